//! `tracer list` shows each choice and its reason.

use super::*;

#[test]
fn the_trampoline_is_used_only_where_it_is_safe() {
    let sandbox = Sandbox::with("throw-O2 recurse-O0 gonames clones libwork.so");
    for (probe, returns, reason) in [
        ("throw-O2:after", "trampoline", "cannot unwind"),
        ("throw-O2:roomy", "trampoline", "cannot unwind"),
        ("throw-O2:middle", "sites", "may unwind"),
        ("throw-O2:_start", "sites", "never returns"),
        ("libwork.so:through", "sites", "indirect call"),
        ("recurse-O0:descend", "sites", "recurse"),
        ("gonames:Serve", "sites", "Go"),
        ("clones:with_data", "off", "cannot be decoded with certainty"),
    ] {
        let function = &sandbox.json(&format!("list --probe ./{probe}"))["functions"][0];
        assert_eq!(function["returns"], returns, "{probe}");
        assert_has(function["reason"].as_str().unwrap(), &[reason]);
    }
}

#[test]
fn an_entry_moves_to_an_emulated_instruction_and_off_a_vector_one() {
    let sandbox = Sandbox::with("libwork.so vex");
    let entry =
        |arguments: &str| sandbox.json(&format!("list {arguments}"))["functions"][0]["sites"][0].clone();
    let (first, moved) = (entry("--probe libwork:guarded --entries first"), entry("--probe libwork:guarded"));
    assert_eq!((&first["stepped"], &moved["stepped"]), (&true.into(), &false.into()));
    assert_eq!(moved["address"].as_u64().unwrap() - first["address"].as_u64().unwrap(), 4);
    let past_vectors = entry("--probe ./vex:all_equal")["address"].as_u64().unwrap();
    sandbox
        .tracer(&format!("list --probe ./vex:{:#x}", past_vectors - 4))
        .failed(1, &["not the start of an instruction that can safely be probed"]);
    sandbox
        .tracer(&format!("list --probe ./vex:{:#x}", past_vectors + 1))
        .failed(1, &["not the start of an instruction"]);
}

#[test]
fn naming_options() {
    let sandbox = Sandbox::with("names libfoo.so");
    let name = |arguments: &str| sandbox.json(&format!("list {arguments}"))["functions"][0]["name"].clone();
    assert_eq!(name("--probe ./names:gui_form_draw_all --naming PREFIX"), "gui.form.draw_all");
    assert_eq!(
        name("--probe ./names:paint --map ui.main=./names:widget::* --map other=./names:*"),
        "ui.main.paint"
    );
    assert_eq!(name("--probe ./names:secret --strip-namespace acme::gui"), "names.names.secret");
    assert_has(&sandbox.tracer("list --probe ./names:gui_* --filter gui.form").stderr, &["--naming prefix"]);
    assert_has(&sandbox.tracer("list --probe libfoo:func --filter func").stderr, &["--filter '*.*.func'"]);
    let listed = sandbox.tracer("list --probe libfoo:func --filter gui.*").succeeded();
    assert_has(
        &(listed.stdout + &listed.stderr),
        &["gui.MainForm.func", "filtered out", "2 functions selected, 1 filtered out"],
    );
}

#[test]
fn an_emitted_definition_lists_the_same() {
    let sandbox = Sandbox::with("myserver server");
    let probes =
        "--probe ./myserver:http::* --probe ./myserver:query(sql:str)->errno --probe usdt:./server:* --args";
    sandbox.write("emitted.toml", sandbox.tracer(&format!("list {probes} --emit-def")).succeeded().stdout);
    let [typed, defined] = [probes, "--def emitted.toml"].map(|arguments| {
        let listed = sandbox.json(&format!("list {arguments}"));
        let functions = listed["functions"].as_array().unwrap().iter();
        functions
            .map(|function| ["name", "items", "sites", "error_rule"].map(|field| function[field].clone()))
            .collect::<Vec<_>>()
    });
    assert_eq!((typed.len(), &typed), (6, &defined));
}
