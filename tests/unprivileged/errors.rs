//! Each error names its cause and the fix.

use std::fs;

use super::*;

#[test]
fn recording_without_root() {
    Sandbox::for_work()
        .tracer_as(NOBODY, "--probe ./libwork.so:func")
        .failed(1, &["needs root", "run: sudo ", "--probe ./libwork.so:func"]);
}

#[test]
fn values_tests_and_chains_that_cannot_work() {
    let sandbox = Sandbox::with("values-O2 libwork.so server");
    for (arguments, status, pieces) in [
        ("list --probe ./values-O2:handle(req->lem)", 1, &["no field `lem`", "did you mean `len`"][..]),
        ("list --probe ./values-O2:handle(rek->len)", 1, &["no argument `rek`", "did you mean `req`"]),
        ("list --probe ./libwork.so:func(req->len)", 1, &["no debug info", "`req->8: u32`"]),
        ("list --probe ./libwork.so:func(a:str[2048],b:str[2048])", 1, &["the limit is 4096", "str[64]"]),
        (
            "list --probe ./libwork.so:func(a:i8) --when b>1",
            1,
            &["no probed function has", "the items are: a"],
        ),
        ("list --probe ./values-O2:mixed --when colour==BLEU", 1, &["did you mean `BLUE`"]),
        ("list --probe usdt:./server:shop:ordre", 1, &["did you mean `shop:order`"]),
        ("list --probe usdt:./libwork.so:*", 1, &["has no USDT probes"]),
        ("list --def sqlit", 1, &["did you mean `sqlite`"]),
        ("list --def sqlite --event-set statments", 2, &["did you mean `statements`"]),
        ("--probe a:b --meter hotpsot", 2, &["did you mean `hotspot`"]),
        ("--probe a:b --meter auto-tune:match=a,target=1ms", 2, &["add --meter hotspot"]),
    ] {
        sandbox.tracer(arguments).failed(status, pieces);
    }
    for (options, pieces) in [
        ("max-sise = '1M'", &["my.toml:4:1: no option `max-sise`", "did you mean `max-size`"][..]),
        ("max_size = 'lots'", &["my.toml:4:12: ", "such as 64MiB"]),
        ("args = 'yes'", &["my.toml:4:8: ", "true or false"]),
    ] {
        sandbox.write("my.toml", format!("[product]\nname = 'my'\n[options]\n{options}"));
        sandbox.tracer("list --def my.toml").failed(1, pieces);
    }
    assert_has(&sandbox.tracer("help meter").succeeded().stdout, &["hotspot:total=10us,self=2us"]);
    assert_has(&sandbox.tracer("record --help").succeeded().stdout, &["tracer help meter"]);
}

#[test]
fn names_that_lead_nowhere() {
    let sandbox = Sandbox::with("libwork.so shapes-pie shapes-dynsym");
    for (arguments, pieces) in [
        (
            "--probe libwrok:func",
            &[
                "no library or program `libwrok`",
                "did you mean `libwork`",
                "loader's cache",
                "sudo drops LD_LIBRARY_PATH",
            ][..],
        ),
        ("--probe ./absent:func", &["cannot open ./absent", "No such file"]),
        (
            "--probe libwork:thruogh",
            &[
                "no function `thruogh` in libwork.so",
                "did you mean `through`",
                "tracer list --probe 'libwork:*'",
            ],
        ),
        ("--probe ./shapes-pie:folded", &["exists only inlined", "inlined into: hidden"]),
        ("--probe ./shapes-dynsym:hidden", &["stripped", "--debug-dir"]),
        ("--probe ./shapes-pie:0x5", &["in no known function"]),
        ("--probe kernel:vfs_raed", &["did you mean `vfs_read`"]),
        ("--probe kernel:_raw_spin_lock", &["deny list"]),
        ("--probe libwork:func --pid 4194305", &["no process 4194305"]),
        ("--probe libwork:func -- ./absent", &["cannot run `./absent`"]),
    ] {
        sandbox.tracer(&format!("list {arguments}")).failed(1, pieces);
    }
}

#[test]
fn bad_usage() {
    let sandbox = Sandbox::for_work();
    for (arguments, pieces) in [
        ("--filter gui.[a", &["unclosed", "a glob takes"][..]),
        ("--filter a.b.c.d", &["4 parts", "COMPONENT[.PACKAGE[.FUNCTION]]"]),
        ("--probe func", &["names no object", "OBJECT:FUNCTION"]),
        ("--max-size 10KiB --files 8", &["too small for 8 files", "--max-size 128KiB"]),
        ("--max-size big", &["64MiB"]),
        ("--sample 0", &["random:N"]),
        ("--snapshot-on stuck:gui", &["over=5s"]),
        ("--pid 1 --comm x", &["cannot be used with"]),
        ("./work", &["goes after `--`"]),
    ] {
        sandbox.tracer(&format!("--probe libwork:func {arguments}")).failed(2, pieces);
    }
}

#[test]
fn a_pattern_that_the_shell_expanded() {
    let sandbox = Sandbox::with("libfoo.so");
    ["gui.c", "gui.h"].iter().for_each(|name| fs::write(sandbox.path(name), "").unwrap());
    sandbox.tracer("--probe libfoo:func --filter gui.c gui.h").failed(2, &["the shell expanded", "'gui.*'"]);
    assert_has(
        &sandbox.tracer("list --probe libfoo:func --filter gui.c").stderr,
        &["the shell may have expanded", "'gui.*'"],
    );
}

#[test]
fn files_that_cannot_be_probed() {
    let sandbox = Sandbox::with("library32.so");
    let whole = fs::read(fixture("libwork.so")).unwrap();
    let changed = |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..]].concat();
    for (contents, why) in [
        (whole[..whole.len() / 2].to_vec(), "truncated or corrupt"),
        (whole[..10].to_vec(), "truncated"),
        (changed(32, &[0xff; 16]), "truncated or corrupt"),
        (changed(18, &[183, 0]), "another architecture"),
        (b"#!/usr/bin/env python3\n".to_vec(), "--probe 'python3:*'"),
        (Vec::new(), "not an ELF file"),
    ] {
        fs::write(sandbox.path("object"), contents).unwrap();
        sandbox.tracer("list --probe ./object:func").failed(1, &["cannot probe", why]);
    }
    sandbox.tracer("list --probe library32.so:func").failed(1, &["32-bit"]);
    sandbox.run("mkfifo pipe").succeeded();
    sandbox.tracer("list --probe ./pipe:func").failed(1, &["not a plain file"]);
}

#[test]
fn no_damage_to_an_object_makes_the_tracer_panic() {
    let (sandbox, whole) = (Sandbox::with(""), fs::read(fixture("throw-O2")).unwrap());
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize
    };
    for round in 0..150 {
        let mut damaged = whole.clone();
        (0..60).for_each(|_| damaged[random() % whole.len()] = random() as u8);
        fs::write(sandbox.path("object"), damaged).unwrap();
        let listed = sandbox.tracer("list --probe ./object:*");
        assert!(matches!(listed.status.code(), Some(0 | 1)), "round {round}: {}", listed.stderr);
    }
}

#[test]
fn nothing_to_read_or_steer() {
    let sandbox = Sandbox::for_work();
    sandbox.tracer("report").failed(1, &["cannot read tracer.data", "tracer record"]);
    sandbox.tracer("print work").failed(1, &["no trace in work"]);
    sandbox.tracer("rm .").failed(1, &["no trace"]);
    sandbox.tracer("ctl status").failed(1, &["no collection is running"]);
    sandbox.tracer("ctl --name ../x status").failed(1, &["cannot name a collection"]);
}
