//! Parquet, read by DuckDB.

use serde_json::json;
use tracer_tests::{Finished, assert_has};

use crate::readers::read;
use crate::shop::{self, PROBES, figures, figures_query, reported};

const CALLS: &str = "read_parquet('fleet/**/*.parquet', hive_partitioning = true)";

#[test]
fn three_hosts_are_queried_as_one() {
    let sandbox = shop::sandbox();
    // The last takes more than one row group, and its name cannot be that of a directory.
    for (trace, host, orders) in [("a", "web-1", 10), ("b", "web-2", 200), ("c", "../it's=db", 50_000)] {
        let mut record = sandbox.command("unshare --uts sh -c");
        record.args([r#"echo "$0" > /proc/sys/kernel/hostname && exec "$@""#, host]);
        let tracer = sandbox.command(&format!(
            "tracer -o {trace} --name shop --ring-size 64M {PROBES} -- ./shop deep {orders}"
        ));
        Finished::of(record.arg(tracer.get_program()).args(tracer.get_args())).succeeded();
    }
    sandbox.tracer("export a --format parquet -o fleet").succeeded();
    sandbox.tracer("export a b c --format parquet -o fleet").succeeded();
    assert_has(&sandbox.tracer("export b --format parquet -o fleet/").succeeded().stderr, &["nothing new"]);
    assert_eq!(figures(&read(&sandbox, "duckdb", &figures_query(CALLS))), reported(&sandbox, "a b c"));

    let sql = format!(
        "SELECT host, collection, count(*) AS calls, count(caller) AS inner_calls, any_value(typeof(time)) AS type,
            bool_and(epoch_us(time) = start_ns // 1000 AND abs(epoch(time) - epoch(date)) < 2 * 86400) AS is_dated
        FROM {CALLS} GROUP BY ALL ORDER BY calls"
    );
    let row = |host: &str, trace: &str| {
        let figures = reported(&sandbox, trace);
        let calls: u64 = figures.values().map(|figures| figures[0]).sum();
        let inner = calls - figures["shop._.order"][0] - 1;
        json!({ "host": host, "collection": "shop", "calls": calls, "inner_calls": inner,
            "type": "TIMESTAMP WITH TIME ZONE", "is_dated": true })
    };
    assert_eq!(
        read(&sandbox, "duckdb", &sql),
        [row("web-1", "a"), row("web-2", "b"), row("../it's=db", "c")]
    );
    assert!(sandbox.path("fleet/host=..%2Fit%27s%3Ddb").is_dir());
}
