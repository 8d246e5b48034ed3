//! What a state accepts and refuses, and the states that releases have stored.

use arrow_device::loader::LoaderOptions;
use serde_json::Value;

use crate::{KINDS, Kind, Numbers, ids, loader, take};

fn options() -> LoaderOptions {
    LoaderOptions::new(4).shuffle(true).seed(1).window(16)
}

#[test]
fn a_state_of_other_data_or_options_is_refused_by_the_difference() {
    let source = Numbers::new(&[10, 20, 30]);
    let mut first = loader(Kind::Fragments, &source, options()).unwrap();
    take(&mut first, 0, 2);
    let state = first.state();
    let refusal = |kind, source: &Numbers, options| {
        let mut other = loader(kind, source, options).unwrap();
        let (before, error) = (other.state(), other.load_state(&state).unwrap_err());
        assert_eq!(other.state(), before);
        error.to_string()
    };
    for (options, difference) in [
        (options().seed(2), "`seed` is 1, and this loader has 2"),
        (options().shuffle(false), "`shuffle`"),
        (options().window(32), "`window`"),
        (options().even(true), "`even`"),
        (options().drop_last(true), "`drop_last`"),
        (options().shard(0, 2), "`splits`"),
        (LoaderOptions::new(5).shuffle(true), "`batch_size * world_size` is 4"),
    ] {
        assert!(refusal(Kind::Fragments, &source, options).contains(difference), "{difference}");
    }
    let named =
        |names: [&str; 3]| Numbers { names: names.map(String::from).into(), ..source.clone() };
    for (other, difference) in [
        (Numbers::new(&[10, 20, 31]), "rows is 60"),
        (Numbers::new(&[30, 30]), "fragments is 3"),
        (Numbers::new(&[20, 10, 30]), "row counts"),
        (named(["data/part-1", "data/part-0", "data/part-2"]), "set its \"names\" to null"),
    ] {
        assert!(refusal(Kind::Fragments, &other, options()).contains(difference), "{difference}");
    }
    assert!(refusal(Kind::Table, &source, options()).contains("source"));

    let moved = named(["/mnt/x/part-0", "/mnt/x/part-1", "/mnt/x/part-2"]);
    assert_eq!(
        loader(Kind::Fragments, &moved, options().prefetch(0)).unwrap().load_state(&state).unwrap(),
        0
    );
    let mut unnamed: Value = serde_json::from_str(&state).unwrap();
    unnamed["names"] = Value::Null;
    let mut renamed = loader(Kind::Fragments, &named(["a", "b", "c"]), options()).unwrap();
    assert_eq!(renamed.load_state(&unnamed.to_string()).unwrap(), 0);
}

#[test]
fn what_is_no_state_is_refused() {
    let mut own = loader(Kind::Table, &Numbers::new(&[10]), options()).unwrap();
    let state = own.state();
    for (text, cause) in [
        (String::new(), "not a loader's state"),
        ("{}".into(), "no \"format\""),
        (state.replace("\"format\":1", "\"format\":3"), "upgrade"),
        (state.replace("\"step\":0", "\"step\":-1"), "not a count"),
    ] {
        assert!(own.load_state(&text).unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn a_loader_without_a_seed_adopts_the_states_and_an_unread_epoch_keeps_its_place() {
    for kind in KINDS {
        let open = || loader(kind, &Numbers::new(&[30, 30]), LoaderOptions::new(4).shuffle(true));
        let (mut first, mut second) = (open().unwrap(), open().unwrap());
        let expected = [2, 3].map(|epoch| ids(&mut first, epoch));
        take(&mut first, 2, 5);
        second.load_state(&first.state()).unwrap();
        drop(second.epoch(2).unwrap());
        assert_eq!(second.state(), first.state());
        assert_eq!(ids(&mut second, 2), expected[0][5..]);
        assert_eq!([2, 3].map(|epoch| ids(&mut second, epoch)), expected);
    }
}

#[test]
fn a_stream_that_is_shorter_than_its_state_is_an_error() {
    let mut long = loader(Kind::Stream, &Numbers::new(&[100]), options()).unwrap();
    take(&mut long, 0, 20);
    let mut short = loader(Kind::Stream, &Numbers::new(&[50]), options()).unwrap();
    short.load_state(&long.state()).unwrap();
    assert!(take(&mut short, 0, 1).1.unwrap().to_string().contains("ended after 50 rows"));
}

#[test]
fn stored_states_resume_into_the_same_rows() {
    let stored: Value =
        serde_json::from_str(include_str!("../fixtures/0.1.1/states.json")).unwrap();
    let mut source = Numbers::default();
    for (name, groups) in stored["files"].as_object().unwrap() {
        for rows in groups.as_array().unwrap() {
            source.counts.push(rows.as_u64().unwrap() as usize);
            source.names.push(name.clone());
        }
    }
    for case in stored["cases"].as_array().unwrap() {
        let count = |name: &str| case["options"][name].as_u64().map(|it| it as usize);
        let flag = |name: &str| case["options"][name] == true;
        let mut options = LoaderOptions::new(count("batch_size").unwrap())
            .shard(count("rank").unwrap(), count("world_size").unwrap())
            .window(count("window").unwrap())
            .rows(source.counts.iter().sum())
            .shuffle(flag("shuffle"))
            .even(flag("even"))
            .drop_last(flag("drop_last"));
        options = count("splits").into_iter().fold(options, LoaderOptions::splits);
        let kind =
            ["table", "fragments", "stream"].iter().position(|it| case["state"]["source"] == *it);
        let mut own = loader(KINDS[kind.unwrap()], &source, options).unwrap();
        let epoch = own.load_state(&case["state"].to_string()).unwrap();
        assert_eq!(Value::from(ids(&mut own, epoch)), case["rows"], "{}", case["options"]);
    }
}
