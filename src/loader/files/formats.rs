//! A glance at a folder's metadata, to tell whether its files hold the rows that their writer means.
//!
//! No table format is implemented. A folder whose rows would be wrong is refused, and one that leaves
//! doubt gets a warning.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::tree::{Tree, child, name};
use crate::error::{Error, Result};
use crate::loader::parallel;

/// More commits of a Delta table are not read.
const MOST_COMMITS: usize = 500;
const SPLITS: [&str; 7] = ["train", "test", "validation", "valid", "val", "dev", "eval"];

/// What a table's metadata says of the files that were found.
enum Verdict {
    Right,
    Unknown(&'static str),
    Wrong(String),
}

pub(super) struct Glance<'a> {
    tree: &'a Tree<'a>,
    is_glob: bool,
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|it| it.to_str()).unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn superseded(file: &Path) -> Verdict {
    Verdict::Wrong(format!("{:?} is no longer a part of it", file_name(file)))
}

impl<'a> Glance<'a> {
    /// Those of `files` that hold rows, and warnings.
    pub(super) fn run(
        tree: &'a Tree<'a>,
        files: Vec<PathBuf>,
        is_glob: bool,
    ) -> Result<(Vec<PathBuf>, Vec<String>)> {
        let glance = Self { tree, is_glob };
        let mut folders = BTreeMap::<&Path, Vec<&Path>>::new();
        for file in &files {
            folders.entry(file.parent().unwrap_or(file)).or_default().push(file);
        }
        let (mut tables, mut warnings) = (BTreeMap::<&Path, Vec<&Path>>::new(), Vec::new());
        for (folder, own) in &mut folders {
            let entries = tree.entries(folder);
            glance.keep_saved(&entries, own)?;
            let verdict = glance.databricks(&entries, own)?;
            report(
                "Databricks",
                folder,
                verdict,
                "list the files that its `_committed` files add and do not remove",
                &mut warnings,
            )?;
            // A table may start above the root, if that is one of its partitions or Iceberg's `data`.
            let is_inside = |it: &Path| it != tree.root && it.starts_with(&tree.root);
            let goes_up = |it: &&Path| {
                is_inside(it) || file_name(it).contains('=') || file_name(it) == "data"
            };
            for table in
                std::iter::successors(Some(*folder), |it| Some(*it).filter(goes_up)?.parent())
            {
                tables.entry(table).or_default().extend(&*own);
            }
        }
        for (table, own) in &tables {
            let route = "in Python, give `lambda: DeltaTable(path).scan()` as the source, or without deletion vectors its `to_pyarrow_dataset()`";
            report("Delta", table, glance.delta(table, own)?, route, &mut warnings)?;
            let route =
                "in Python, give `lambda: table.scan().to_arrow_batch_reader()` as the source";
            report("Iceberg", table, glance.iceberg(table, own)?, route, &mut warnings)?;
            report(
                "Hudi",
                table,
                glance.hudi(table, own),
                "give the batches of a Hudi reader as a stream",
                &mut warnings,
            )?;
        }
        let kept: HashSet<&Path> = folders.into_values().flatten().collect();
        let files = Vec::from_iter(files.iter().filter(|it| kept.contains(it.as_path())).cloned());
        warnings.extend(glance.splits(&files)?);
        Ok((files, warnings))
    }

    /// Null if it is no JSON.
    fn json(&self, file: &Path) -> Result<Value> {
        Ok(serde_json::from_slice(&self.tree.read(file, u64::MAX)?).unwrap_or_default())
    }

    /// Hugging Face's `datasets` leaves old shards, caches and unfinished files beside those that it lists.
    fn keep_saved(&self, entries: &[PathBuf], files: &mut Vec<&Path>) -> Result<()> {
        let entry = |name| entries.iter().find(|it| file_name(it) == name);
        if entry("dataset_info.json").is_some() {
            files.retain(|it| !file_name(it).starts_with("cache-"));
        }
        let Some(state) = entry("state.json").map(|it| self.json(it)).transpose()? else {
            return Ok(());
        };
        let listed = HashSet::<_>::from_iter(
            items(&state["_data_files"]).filter_map(|it| it["filename"].as_str()),
        );
        files.retain(|it| listed.is_empty() || listed.contains(file_name(it)));
        match listed
            .iter()
            .filter(|it| !self.is_glob && files.len() < listed.len() && entry(it).is_none())
            .min()
        {
            Some(lost) => Err(Error::invalid(format!(
                "its `state.json` lists {lost:?}, which is not there; save the dataset again"
            ))),
            None => Ok(()),
        }
    }

    fn databricks(&self, entries: &[PathBuf], files: &[&Path]) -> Result<Verdict> {
        let commits =
            Vec::from_iter(entries.iter().filter(|it| file_name(it).starts_with("_committed_")));
        let commits =
            parallel::each(commits.len(), self.tree.threads(), |it| self.json(commits[it]))?;
        let removed = commits.iter().flat_map(|it| items(&it["removed"])).filter_map(Value::as_str);
        let removed = HashSet::<_>::from_iter(removed);
        Ok(files
            .iter()
            .find(|it| removed.contains(file_name(it)))
            .map_or(Verdict::Right, |it| superseded(it)))
    }

    fn delta(&self, table: &Path, files: &[&Path]) -> Result<Verdict> {
        let log = self.tree.entries(&child(table, "_delta_log"));
        let version = |it: &PathBuf| file_name(it).strip_suffix(".json")?.parse::<usize>().ok();
        let commits = Vec::from_iter(log.iter().filter(|it| version(it).is_some()));
        let commits = &commits[commits.len().saturating_sub(MOST_COMMITS)..];
        let texts = parallel::each(commits.len(), self.tree.threads(), |it| {
            self.tree.read(commits[it], u64::MAX)
        })?;
        let mut is_whole = commits.last().is_some_and(|it| version(it) == Some(commits.len() - 1));

        // For each file, whether it has a deletion vector, or `None` once it is removed.
        let (mut known, mut is_mapped) = (HashMap::new(), false);
        for text in &texts {
            let actions = serde_json::Deserializer::from_slice(text).into_iter::<Value>();
            let actions =
                Vec::from_iter(actions.map_while(|it| it.inspect_err(|_| is_whole = false).ok()));
            let path = |it: &Value| {
                Some(child(table, &percent_decode_str(it["path"].as_str()?).decode_utf8_lossy()))
            };
            // One commit may remove a file and add it again.
            known.extend(actions.iter().filter_map(|it| Some((path(&it["remove"])?, None))));
            let has_vector = |it: &Value| !it["add"]["deletionVector"].is_null();
            known.extend(
                actions.iter().filter_map(|it| Some((path(&it["add"])?, Some(has_vector(it))))),
            );
            for metadata in actions.iter().filter_map(|it| it.get("metaData")) {
                let mode = metadata["configuration"]["delta.columnMapping.mode"].as_str();
                is_mapped = matches!(mode, Some("name" | "id"));
            }
        }
        let find = |wanted: Option<Option<bool>>| {
            files.iter().find(|&&it| known.get(it).copied() == wanted)
        };
        Ok(match (find(Some(Some(true))), find(Some(None))) {
            (Some(_), _) => Verdict::Wrong("deletion vectors hide some of their rows".into()),
            (_, Some(file)) => superseded(file),
            _ if is_mapped => Verdict::Wrong("its columns are mapped to other names".into()),
            _ if log.is_empty() || (is_whole && find(None).is_none()) => Verdict::Right,
            _ if is_whole => Verdict::Unknown("its log does not have every one of them"),
            _ => Verdict::Unknown("only the end of its log was read"),
        })
    }

    fn iceberg(&self, table: &Path, files: &[&Path]) -> Result<Verdict> {
        let entries = self.tree.entries(&child(table, "metadata"));
        let version = |it: &&PathBuf| {
            file_name(it).trim_start_matches('v').split(['-', '.']).next()?.parse::<u64>().ok()
        };
        let latest = entries
            .iter()
            .filter(|it| file_name(it).contains(".metadata.json"))
            .max_by_key(version);
        let Some(metadata) = latest.map(|it| self.json(it)).transpose()? else {
            return Ok(Verdict::Right);
        };

        let mut names = BTreeSet::new();
        list_names(&metadata["schemas"], None, &mut names);
        let ids = HashSet::<_>::from_iter(names.iter().map(|(id, _)| id));
        let spellings = HashSet::<_>::from_iter(names.iter().map(|(_, name)| name));
        let snapshots = || items(&metadata["snapshots"]);
        let current = snapshots().find(|it| it["snapshot-id"] == metadata["current-snapshot-id"]);
        let total = |key| current?["summary"][key].as_str()?.parse::<usize>().ok();
        let data = child(table, "data");
        let has_all = !self.is_glob && data.starts_with(&self.tree.root);
        // Earlier snapshots may have expired, and left their files.
        let only_appends = snapshots().all(|it| it["summary"]["operation"] == "append")
            && snapshots().any(|it| it["parent-snapshot-id"].is_null());
        Ok(match total("total-data-files") {
            _ if ids.len() < names.len() || spellings.len() < names.len() => {
                Verdict::Wrong("columns have been renamed or replaced".into())
            }
            _ if total("total-delete-files") > Some(0) => {
                Verdict::Wrong("delete files hide some of their rows".into())
            }
            Some(live) if files.len() > live => {
                Verdict::Wrong(format!("it has {live} files, and {} were found", files.len()))
            }
            Some(live) if only_appends || (has_all && files.len() == live) => Verdict::Right,
            _ => Verdict::Unknown("its metadata does not show that all are live"),
        })
    }

    /// A file is called `GROUP_TOKEN_TIME.parquet`, and the latest of each group counts.
    fn hudi(&self, table: &Path, files: &[&Path]) -> Verdict {
        let mut timeline = self.tree.entries(&child(table, ".hoodie"));
        if timeline.is_empty() {
            return Verdict::Right;
        }
        timeline.extend(self.tree.entries(&child(table, ".hoodie/timeline")));
        let mut groups = HashSet::new();
        if let Some(file) =
            files.iter().find(|it| !groups.insert((it.parent(), file_name(it).split('_').next())))
        {
            return Verdict::Wrong(format!(
                "{:?} is one of several versions of a file",
                file_name(file)
            ));
        }
        let folders = HashSet::<_>::from_iter(files.iter().filter_map(|it| it.parent()));
        if folders
            .into_iter()
            .flat_map(|it| self.tree.entries(it))
            .any(|it| file_name(&it).contains(".log."))
        {
            return Verdict::Wrong("log files change some of their rows".into());
        }
        match timeline.iter().any(|it| file_name(it).ends_with(".replacecommit")) {
            true => Verdict::Unknown("some of its files have been replaced"),
            false => Verdict::Right,
        }
    }

    /// A warning if the files belong to several splits.
    fn splits(&self, files: &[PathBuf]) -> Result<Option<String>> {
        let (root, entries) = (&self.tree.root, self.tree.entries(&self.tree.root));
        let saved = entries.iter().find(|it| file_name(it) == "dataset_dict.json");
        let saved = saved.map(|it| self.json(it)).transpose()?.unwrap_or_default();
        let split_of = |part: &'_ str| {
            let word = part
                .trim_start_matches("split=")
                .split(['-', '_', '.'])
                .next()
                .filter(|it| SPLITS.contains(it));
            items(&saved["splits"]).any(|it| it == part).then_some(part).or(word).map(String::from)
        };
        let own = files.iter().filter_map(|it| {
            it.strip_prefix(root).ok()?.iter().find_map(|it| split_of(it.to_str()?))
        });
        let found = Vec::from_iter(BTreeSet::from_iter(own));
        Ok((found.len() > 1).then(|| {
            format!("{:?} holds the splits {found:?}, and all are read; give one's folder, or a glob for its files", name(root))
        }))
    }
}

/// Adds each field of Iceberg's schemas: its id, and its parent's id with its name.
fn list_names<'a>(
    value: &'a Value,
    parent: Option<i64>,
    names: &mut BTreeSet<(i64, (Option<i64>, &'a str))>,
) {
    let own = value["id"].as_i64().zip(value["name"].as_str());
    names.extend(own.map(|(id, name)| (id, (parent, name))));
    let inner = items(value).chain(value.as_object().into_iter().flat_map(|it| it.values()));
    inner.for_each(|it| list_names(it, own.map(|(id, _)| id).or(parent), names));
}

fn report(
    format: &str,
    table: &Path,
    verdict: Verdict,
    route: &str,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let (table, route) = (name(table), format!("{route}. A list of files is read as it is"));
    match verdict {
        Verdict::Right => {}
        Verdict::Unknown(reason) => warnings.push(format!(
            "the files of the {format} table {table:?} may hold other rows than it has, since {reason}; {route}"
        )),
        Verdict::Wrong(reason) => {
            return Err(Error::invalid(format!(
                "the files of the {format} table {table:?} hold other rows than it has, since {reason}; {route}"
            )));
        }
    }
    Ok(())
}
