use serde_json::Value;

/// The output of `report --json`.
pub struct Report(pub Value);

impl Report {
    pub fn rows(&self) -> &[Value] {
        self.0["functions"].as_array().unwrap()
    }

    /// Of the rows whose name is this, or ends in it after a dot.
    pub fn sum(&self, name: &str, field: &str) -> u64 {
        self.rows().iter().filter(|row| is_named(row, name)).map(|row| row[field].as_u64().unwrap()).sum()
    }

    #[track_caller]
    pub fn row(&self, name: &str) -> &Value {
        self.rows()
            .iter()
            .find(|row| is_named(row, name))
            .unwrap_or_else(|| panic!("no {name} in {}", self.0))
    }

    pub fn lost(&self) -> u64 {
        self.0["lost"].as_u64().unwrap()
    }

    /// Each function was called that often, and every call was recorded.
    #[track_caller]
    pub fn assert_exact(&self, expected: &[(&str, u64)]) {
        for &(name, calls) in expected {
            assert_eq!((self.sum(name, "calls"), self.sum(name, "recorded")), (calls, calls), "{name}");
        }
        assert_eq!(self.lost(), 0);
    }
}

fn is_named(value: &Value, name: &str) -> bool {
    value["name"].as_str().is_some_and(|own| own == name || own.ends_with(&format!(".{name}")))
}

/// How many events are of this kind, and about this function if one is named.
pub fn count(events: &[Value], kind: &str, name: &str) -> u64 {
    events.iter().filter(|event| event["kind"] == kind && (name.is_empty() || is_named(event, name))).count()
        as u64
}

/// The calls as `outer(inner() thrown()!)`, with `!` after an unwound call, `>` after a tail call and `?` after an unseen end.
pub fn tree<'a>(events: impl IntoIterator<Item = &'a Value>) -> String {
    let piece = |event: &Value| {
        let name = event["name"].as_str()?.rsplit('.').next()?;
        Some(match (event["kind"].as_str()?, event["end"].as_str()) {
            ("enter", _) => format!(" {name}("),
            ("point", _) => format!(" {name}"),
            ("exit", Some("return")) => ")".to_owned(),
            ("exit", Some("unwind")) => ")!".to_owned(),
            ("exit", _) => ")>".to_owned(),
            ("abandoned", _) => ")?".to_owned(),
            _ => return None,
        })
    };
    events.into_iter().filter_map(piece).collect::<String>().replace("( ", "(").trim().to_owned()
}
