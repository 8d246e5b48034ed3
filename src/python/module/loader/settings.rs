//! The Python `Loader`'s arguments as options.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::loader::{LoaderOptions, Output};
use crate::python::module::arguments;

/// `settings` has the arguments as attributes.
pub(super) fn options(settings: &Bound<'_, PyAny>) -> PyResult<LoaderOptions> {
    let count = |name| arguments::count(name, &settings.getattr(name)?);
    let flag = |name| settings.getattr(name)?.is_truthy();
    let mut options = LoaderOptions::new(count("batch_size")?)
        .shuffle(flag("shuffle")?)
        .drop_last(flag("drop_last")?)
        .even(flag("even")?)
        .writable(flag("writable")?)
        .missing_as_null(settings.getattr("missing")?.eq("null")?)
        .shard(count("rank")?, count("world_size")?)
        .prefetch(count("prefetch")?)
        .device(arguments::device(&settings.getattr("device")?)?);
    if flag("seed_was_given")? {
        options = options.seed(settings.getattr("seed")?.extract()?);
    }
    if !settings.getattr("window")?.is_none() {
        options = options.window(count("window")?);
    }
    if !settings.getattr("memory")?.is_none() {
        options = options.memory(count("memory")?);
    }
    if let Some(name) = settings.getattr("bucket_by")?.extract::<Option<String>>()? {
        options = options.bucket_by(name);
    }
    if !settings.getattr("rows")?.is_none() {
        options = options.rows(count("rows")?);
    }
    if !settings.getattr("splits")?.is_none() {
        options = options.splits(count("splits")?);
    }
    for (name, spec) in settings.getattr("columns")?.cast::<PyDict>()? {
        options = options.output(output(name.extract()?, &spec)?);
    }
    Ok(options)
}

/// One entry of `columns`: its name, and the Python `Output`.
fn output(name: String, spec: &Bound<'_, PyAny>) -> PyResult<Output> {
    let optional =
        |attribute| Ok::<_, PyErr>(Some(spec.getattr(attribute)?).filter(|it| !it.is_none()));
    let source = optional("_source")?;
    let column = || source.as_ref().map_or_else(|| Ok(name.clone()), |column| column.extract());
    let form = optional("_form")?.map(|form| form.extract::<String>()).transpose()?;
    match form.as_deref() {
        Some("arrow") => return Ok(Output::arrow(column()?).named(name)),
        Some("row_index") => return Ok(Output::row_index(name)),
        _ => {}
    }
    let mut output = match (&source, optional("_padding")?) {
        (Some(names), _) if names.is_instance_of::<PyTuple>() => {
            Output::matrix("", arguments::names("names", names)?)
        }
        (_, Some(padding)) => {
            let (length, side, truncate): (_, String, _) = padding.extract()?;
            let lengths = [length, optional("_max_length")?, optional("_multiple_of")?];
            Output::padded(column()?, arguments::padding(lengths, &side, truncate)?)
        }
        _ if form.as_deref() == Some("ragged") => Output::ragged(column()?),
        _ => Output::column(column()?),
    };
    let [dtype, fill, shape, stored] = ["_dtype", "_fill", "_shape", "_stored"].map(optional);
    output.options = arguments::options(dtype?, fill?, shape?, stored?, None)?;
    output = match spec.getattr("_mask")? {
        name if name.is_instance_of::<pyo3::types::PyString>() => {
            output.mask(Some(name.extract()?))
        }
        flag if flag.is_truthy()? => output,
        _ => output.mask(None),
    };
    Ok(output.named(name))
}
