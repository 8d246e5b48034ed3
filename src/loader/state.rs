//! A position in a run of epochs, as JSON. This is a stored format.

use serde_json::{Map, Value, json};

use super::options::LoaderOptions;
use super::source::Source;
use super::source::budget::Choice;
use super::source::fragments::Fragment;
use crate::error::{Error, Result};

/// The keys that only format 2 has. A state is of format 1 if they are all null.
const LATER_KEYS: [&str; 3] = ["filter", "bucket_by", "memory"];

/// The next step to take.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    pub(crate) seed: u64,
    pub(crate) epoch: u64,
    pub(crate) step: usize,
}

impl Position {
    /// Where an iteration starts that is asked for `epoch`. By default that is this position's own epoch, or
    /// the next if this one `is_finished`. Any other epoch than its own starts at the first step.
    pub(crate) fn resumed(self, is_finished: bool, epoch: Option<u64>) -> Self {
        let epoch = epoch.unwrap_or(self.epoch.wrapping_add(is_finished.into()));
        if epoch == self.epoch { self } else { Self { epoch, step: 0, ..self } }
    }
}

/// The seed of a loader that was given none. Several ranks have to agree, so they get 0. Any other has 53
/// `random` bits, which every reader of JSON keeps.
pub(crate) fn default_seed(options: &LoaderOptions, random: u64) -> u64 {
    if options.world_size > 1 { 0 } else { random % (1 << 53) }
}

/// Whatever else the order depends on, in the order in which a difference is reported. A null stands
/// for something that is unknown or has no effect.
pub(super) struct Identity {
    entries: Vec<(&'static str, Value)>,
    /// What `memory` has chosen, or the last state that was read had.
    pub(super) choice: Option<Choice>,
}

impl Identity {
    pub(super) fn new(source: &Source, options: &LoaderOptions) -> Self {
        let (kind, rows, fragments) = match source {
            Source::Table(opened, ..) => ("table", Some(opened.places().end()), None),
            Source::Fragments(all, _) => {
                ("fragments", Some(all.rows()), Some(&all.catalog().fragments))
            }
            Source::Stream(_) => ("stream", options.rows, None),
        };
        let filter = fragments.filter(|_| !options.filters.is_empty()).map(|all| hash_chosen(all));
        let fragments =
            fragments.map(|all| all.iter().filter(|it| it.rows > 0).collect::<Vec<_>>());
        let counts =
            |all: &Vec<&Fragment>| hash(all.iter().flat_map(|it| (it.rows as u64).to_le_bytes()));
        let is_table = matches!(source, Source::Table(..));
        // With `memory`, the window of fragments is in the choice.
        let is_windowed = (options.bucket_by.is_some() || (options.shuffle && !is_table))
            && (options.memory.is_none() || is_table);
        let entries = vec![
            ("source", kind.into()),
            ("filter", filter.into()),
            (
                "bucket_by",
                options.bucket_output().map(|it| options.outputs[it].columns()[0].clone()).into(),
            ),
            ("rows", rows.into()),
            ("fragments", fragments.as_ref().map(Vec::len).into()),
            ("row_counts", fragments.as_ref().map(counts).into()),
            ("names", fragments.as_deref().map(hash_names).into()),
            ("shuffle", options.shuffle.into()),
            ("splits", options.runs().into()),
            ("rows_per_step", options.batch_size.saturating_mul(options.world_size).into()),
            ("window", is_windowed.then_some(options.window_rows()).into()),
            ("even", options.even.into()),
            ("drop_last", options.drop_last.into()),
        ];
        Self {
            entries,
            choice: options.memory.map(|_| Choice { window: rows.unwrap_or(0).max(1), places: 1 }),
        }
    }

    pub(super) fn write(&self, Position { seed, epoch, step }: Position) -> String {
        let memory = self.choice.map(|it| json!({ "window": it.window, "places": it.places }));
        let all = [&self.entries[..], &[("memory", memory.into())]].concat();
        let is_later = all.iter().any(|(key, it)| LATER_KEYS.contains(key) && !it.is_null());
        let format = if is_later { 2 } else { 1 };
        let mut state = json!({ "format": format, "seed": seed, "epoch": epoch, "step": step });
        let entries = all.iter().filter(|(key, _)| is_later || !LATER_KEYS.contains(key));
        entries.for_each(|(key, value)| state[key] = value.clone());
        state.to_string()
    }

    /// The position in `state`, if it was taken from the same order. That includes the `seed`, if one
    /// was chosen and has an effect.
    pub(super) fn read(&mut self, state: &str, seed: Option<u64>) -> Result<Position> {
        let malformed = |reason: String| {
            Error::invalid(format!(
                "this is not a loader's state: {reason}; load one as it was saved"
            ))
        };
        let state: Map<String, Value> =
            serde_json::from_str(state).map_err(|error| malformed(error.to_string()))?;
        let entry = |key| state.get(key).ok_or_else(|| malformed(format!("it has no {key:?}")));
        let number = |key| {
            entry(key)?.as_u64().ok_or_else(|| malformed(format!("its {key:?} is not a count")))
        };
        match number("format")? {
            1 | 2 => {}
            format => {
                return Err(Error::invalid(format!(
                    "this state has the format {format}; upgrade arrow-device to read it"
                )));
            }
        }
        let memory = state.get("memory").filter(|it| !it.is_null());
        match (memory, self.choice) {
            (None, Some(_)) => return Err(difference("memory", &Value::Null, &Value::Bool(true))),
            (Some(stored), None) => return Err(difference("memory", stored, &Value::Null)),
            _ => {}
        }
        for (key, own) in self.entries.iter().chain(&[("seed", seed.into())]) {
            let stored = entry(key)
                .or_else(|it| LATER_KEYS.contains(key).then_some(&Value::Null).ok_or(it))?;
            let may_be_null = matches!(*key, "rows" | "names" | "seed");
            if stored != own && !(may_be_null && (stored.is_null() || own.is_null())) {
                return Err(difference(key, stored, own));
            }
        }
        let step =
            usize::try_from(number("step")?).map_err(|error| malformed(error.to_string()))?;
        let position = Position { seed: number("seed")?, epoch: number("epoch")?, step };
        let choice = |stored: &Value| {
            let count =
                |key: &str| usize::try_from(stored[key].as_u64()?).ok().filter(|&it| it > 0);
            Some(Choice {
                window: count("window")?,
                places: count("places").filter(|&it| it <= 1 << 16)?,
            })
        };
        self.choice = memory
            .map(|it| choice(it).ok_or_else(|| malformed("its \"memory\" is no choice".into())))
            .transpose()?;
        Ok(position)
    }
}

fn difference(key: &str, stored: &Value, own: &Value) -> Error {
    const DATA: &str = "resume on the data that it was taken from, or start a new epoch without it";
    let values = format!("{stored}, and this loader has {own}");
    Error::invalid(match key {
        "source" => format!("the state's source is a {values}; {DATA}"),
        _ if LATER_KEYS.contains(&key) && stored.is_null() => {
            format!(
                "the state was saved without `{key}`; leave that out, or start a new epoch without the state"
            )
        }
        _ if LATER_KEYS.contains(&key) && own.is_null() => {
            format!("the state was saved with `{key}`; give the loader that too")
        }
        "filter" => {
            format!("the state's `filter` chose other rows; give the loader the same, and {DATA}")
        }
        "rows" | "fragments" => format!("the state's number of {key} is {values}; {DATA}"),
        "row_counts" => format!("the state's files or fragments have other row counts; {DATA}"),
        "names" => format!(
            "the state's files or fragments have other names, or another order; {DATA}. If they were only renamed, set its \"names\" to null"
        ),
        "splits" => format!(
            "the state was saved with {stored} `splits`, and this loader has {own}; give `splits` as {stored}. A stream has one for each rank, so it needs a `world_size` of {stored}"
        ),
        "rows_per_step" => {
            format!(
                "the state's `batch_size * world_size` is {values}; give a `batch_size` of {stored} divided by the `world_size`"
            )
        }
        _ => format!("the state's `{key}` is {values}; give the loader the same"),
    })
}

/// Leaves out the folders that all names start with, so that data can be moved.
fn hash_names(fragments: &[&Fragment]) -> String {
    let is_separator = |byte: &u8| matches!(byte, b'/' | b'\\');
    let mut names: Vec<&[u8]> = fragments.iter().map(|fragment| fragment.name.as_bytes()).collect();
    names.dedup();
    let common = names.iter().copied().reduce(|common, name| {
        &common[..common.iter().zip(name).take_while(|(a, b)| a == b).count()]
    });
    let skipped = common.unwrap_or_default().iter().rposition(is_separator).map_or(0, |at| at + 1);
    let bytes = names.iter().flat_map(|name| name[skipped..].iter().chain(&[0]));
    hash(bytes.map(|byte| if is_separator(byte) { b'/' } else { *byte }))
}

/// Which rows of each file are counted, and the `name=value` folders that tell equally named files apart.
fn hash_chosen(fragments: &[Fragment]) -> String {
    let files = fragments.chunk_by(|a, b| a.name == b.name);
    let bytes = files.filter(|file| file.iter().any(|it| it.rows > 0)).flat_map(|file| {
        let folders = file[0].name.split(['/', '\\']).filter(|it| it.contains('='));
        let counted = file.iter().enumerate().filter(|(_, it)| it.rows > 0);
        let words = counted.flat_map(|(index, it)| {
            let bits = it.chosen.iter().flat_map(|bits| {
                let words = bits.bit_chunks();
                words.iter().chain([words.remainder_bits()])
            });
            [index as u64, it.stored_rows as u64].into_iter().chain(bits)
        });
        folders.flat_map(str::bytes).chain(words.flat_map(u64::to_le_bytes))
    });
    hash(bytes)
}

/// FNV-1a, as text because some readers of JSON round large numbers.
fn hash(bytes: impl Iterator<Item = u8>) -> String {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.fold(0xcbf2_9ce4_8422_2325, mix))
}
