//! How well the overhead budget holds.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use anyhow::Result;

use super::calls::bytes_an_event;
use super::measure::{compare, figure, print_rows, state};
use super::rig::{Rig, keep_busy};
use crate::shell::Run;

/// Inserts, an index, a join, grouping and sorting.
fn script(rows: u32) -> String {
    format!(
        "create table t(a integer primary key, b text, c int);
         with recursive n(x) as (select 1 union all select x + 1 from n where x < {rows})
           insert into t select x, printf('%x', x * 2654435761 % 4294967296), x * 7919 % 1000 from n;
         create index i on t(b);
         select count(*) from t one join t other on one.b = other.b;
         select c, count(*), max(b) from t group by c order by 2;
         update t set c = c + 1 where b like '%a%';"
    )
}

/// It runs for three to five seconds.
pub fn long_script() -> String {
    script(1_300_000)
}

pub fn copy_sqlite(rig: &Rig) -> Result<()> {
    fs::write(rig.path("short.sql"), script(100))?;
    Ok(fs::copy("/usr/lib/x86_64-linux-gnu/libsqlite3.so.0", rig.path("libsqlite3.so.0")).map(drop)?)
}

pub fn sqlite(rig: &Rig) -> Result<()> {
    copy_sqlite(rig)?;
    fs::write(rig.path("long.sql"), long_script())?;
    for (threads, budgets) in [(1, &[2, 5, 10][..]), (2, &[5])] {
        let load = format!("./sql long.sql {threads}");
        let traced = budgets.iter().map(|budget| {
            (
                format!("tracer, {budget}%"),
                format!(
                    "./tracer -o at-{budget}-{threads} --overhead {budget}% --probe libsqlite3:* -- {load}"
                ),
            )
        });
        let lines: Vec<_> = [("untraced".to_owned(), load.clone())].into_iter().chain(traced).collect();
        // A probe's time is system time, so the second figure shows it even when the machine's speed drifts.
        let (mut seconds, mut system_factors) =
            (vec![Vec::new(); lines.len()], vec![Vec::new(); lines.len()]);
        for (index, (_, line)) in (0..rig.rounds).flat_map(|_| lines.iter().enumerate()) {
            let printed: Vec<f64> =
                rig.command(line).text()?.lines().map(str::parse).collect::<Result<_, _>>()?;
            system_factors[index].push(printed[0]);
            seconds[index].push(printed[1] / 1e9);
        }
        let names: Vec<&str> = lines.iter().map(|(name, _)| name.as_str()).collect();
        print_rows(
            &format!("All exported functions of libsqlite3; busy threads: {threads}"),
            "s",
            &names,
            seconds,
        );
        print_rows("The same, as CPU time ÷ user time", "", &names, system_factors);
    }

    // Unbudgeted, the hot functions would take hours, so the true counts are taken without them.
    let report = rig.json("report at-2-1")?;
    let rows = || report["functions"].as_array().into_iter().flatten();
    let hot: String = rows()
        .filter(|row| row["calls"].as_u64() > Some(1000))
        .map(|row| format!(" --exclude {}", row["name"].as_str().unwrap_or("")))
        .collect();
    rig.command(&format!("./tracer --probe libsqlite3:*{hot} -- ./sql long.sql 1")).text()?;
    let recorded: HashMap<_, _> = rows().map(|row| (row["name"].clone(), row["recorded"].clone())).collect();
    let truth = rig.json("report")?;
    let rare: Vec<_> = truth["functions"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|row| row["calls"].as_u64() < Some(100))
        .collect();
    let exact = rare.iter().filter(|row| recorded.get(&row["name"]) == Some(&row["calls"])).count();
    state(
        "Functions called under 100 times, at 2%",
        "recorded exactly",
        format!("{exact} of {}", rare.len()),
    );
    rig.command("./tracer --probe libsqlite3:* -- ./sql short.sql 1").text()?;
    state("Bytes on disk an event", "all of libsqlite3", figure(bytes_an_event(&rig.json("info")?)));
    Ok(())
}

pub fn estimates(rig: &Rig) -> Result<()> {
    for rounds in [20_000, 4000, 1000, 100] {
        let (period, mut work) = (std::cell::Cell::new(0.0), rig.start("./work"));
        let (pid, work) = (work.pid(), std::cell::RefCell::new(&mut work));
        let ratio = || {
            rig.record(&format!("--pid {pid} --overhead 2% --probe libwork:func"))?;
            let calls =
                keep_busy(&mut work.borrow_mut(), &format!("busy,{rounds}"), Duration::from_secs(3)) as f64;
            rig.stop()?;
            period.set(3e6 / calls);
            Ok(rig.json("report")?["functions"][0]["calls"].as_f64().unwrap_or(0.0) / calls)
        };
        ratio()?;
        compare(
            &format!("Estimated ÷ true calls, at one call in {} µs", figure(period.get())),
            "",
            rig.rounds,
            &[("tracer, 2%", &ratio)],
        )?;
    }
    Ok(())
}
