//! On programs that nobody here wrote, `diff` puts the failing call first. Each probe is scoped to the command.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use super::*;

#[track_caller]
fn assert_first(sandbox: &Sandbox, pieces: &[&str]) {
    let findings = Findings::of(sandbox, "diff good bad");
    assert_eq!(findings.find("new-error", pieces), &findings.0[0], "{findings}");
}

fn database() -> Sandbox {
    let sandbox = Sandbox::with("");
    fs::write(sandbox.path("make.sql"), "create table orders(id);").unwrap();
    fs::write(sandbox.path("add.sql"), "insert into orders values(1);").unwrap();
    sandbox.run("sqlite3 -init make.sql shop.db").succeeded();
    sandbox
}

const INSERT: &str = "sqlite3 -init add.sql shop.db";

#[test]
fn sqlite_on_a_read_only_database() {
    let sandbox = database();
    let set_mode =
        |name: &str, mode| fs::set_permissions(sandbox.path(name), fs::Permissions::from_mode(mode)).unwrap();
    fs::create_dir(sandbox.path("data")).unwrap();
    fs::rename(sandbox.path("shop.db"), sandbox.path("data/shop.db")).unwrap();
    set_mode("data", 0o777);
    for (trace, mode) in [("good", 0o666), ("bad", 0o444)] {
        set_mode("data/shop.db", mode);
        record(
            &sandbox,
            trace,
            "--def libc-io --def sqlite --user nobody",
            "sqlite3 -init add.sql data/shop.db",
        );
    }
    assert_first(&sandbox, &["open", "shop.db", "EACCES"]);
    let findings = Findings::of(&sandbox, "diff good bad --exclude libc");
    assert_eq!(findings.find("new-error", &["step", "READONLY"]), &findings.0[0], "{findings}");
}

#[test]
fn sqlite_on_a_locked_database() {
    let sandbox = database();
    record(&sandbox, "good", "--def sqlite", INSERT);
    fs::write(sandbox.path("lock.sql"), "begin immediate;\n.once locked\nselect 1;\n").unwrap();
    let mut holder = sandbox.command("sqlite3 -init lock.sql shop.db").stdin(Stdio::piped()).spawn().unwrap();
    wait_until("the database is locked", || sandbox.path("locked").exists());
    record(&sandbox, "bad", "--def sqlite", INSERT);
    drop(holder.stdin.take());
    holder.wait().unwrap();
    assert_first(&sandbox, &["step", "BUSY"]);
}

#[test]
fn without_values_the_runs_part_inside_the_failing_statement() {
    let sandbox = database();
    record(&sandbox, "good", "--probe libsqlite3:*", "sqlite3 -bail -init add.sql shop.db");
    record(&sandbox, "bad", "--probe libsqlite3:*", "sqlite3 -bail -readonly -init add.sql shop.db");
    let findings = Findings::of(&sandbox, "diff good bad");
    assert_eq!(findings.0[0]["pattern"], "bifurcation-point", "{findings}");
    assert_has(&findings.0[0]["stack"].to_string(), &["sqlite3_step"]);
}

#[test]
fn git_and_curl_with_a_missing_file() {
    let sandbox = Sandbox::with("");
    sandbox.run("git init -q").succeeded();
    for command in [
        "git hash-object notes.txt".to_owned(),
        format!("curl -s file://{}", sandbox.path("notes.txt").display()),
    ] {
        fs::write(sandbox.path("notes.txt"), "text").unwrap();
        record(&sandbox, "good", "--def libc-io", &command).succeeded();
        record(&sandbox, "again", "--def libc-io", &command).succeeded();
        fs::remove_file(sandbox.path("notes.txt")).unwrap();
        record(&sandbox, "bad", "--def libc-io", &command);
        assert_first(&sandbox, &["notes.txt", "ENOENT"]);
        sandbox.tracer("diff good again --fail-on new-error,bifurcation-point").succeeded();
    }
}
