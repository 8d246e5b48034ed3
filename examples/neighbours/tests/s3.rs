//! The `object_store` recipe on a real S3 server, which `.ci/deep s3` starts.

use std::sync::Arc;

use arrow_device::arrow_array::RecordBatch;
use arrow_device::loader::{Loader, LoaderOptions};
use arrow_device::{Error, Tensor};
use neighbours::{Result, object_store::Bucket};
use object_store::{ObjectStoreExt, aws::AmazonS3Builder, path::Path};

fn file(ids: impl Iterator<Item = i64>) -> Result<Vec<u8>> {
    let batch = RecordBatch::try_from_iter([(
        "id",
        Tensor::from(Vec::from_iter(ids)).into_arrow("id")?.1,
    )])?;
    let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None)?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

/// Adds the ids of what is left of the epoch, and has the loader go on from there the next time.
fn read_on(loader: &mut Loader, ids: &mut Vec<i64>) -> std::result::Result<(), Error> {
    let outcome = loader
        .epoch(0)?
        .try_for_each(|batch| batch?["id"].to_vec::<i64>().map(|it| ids.extend(it)));
    loader.load_state(&loader.state())?;
    outcome
}

#[test]
fn a_bucket_is_read_and_a_changed_object_loses_no_row() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let store = AmazonS3Builder::new()
        .with_endpoint(format!("http://127.0.0.1:{}", std::env::var("S3_PORT")?))
        .with_allow_http(true)
        .with_region("us-east-1")
        .with_access_key_id("key")
        .with_secret_access_key("secretkey")
        .with_bucket_name("bucket");
    let store = Arc::new(store.build()?);
    let path = |part: i64| Path::parse(format!("rust/part={part:02}/a b.parquet")).unwrap();
    let put = |part, bytes: Vec<u8>| runtime.block_on(store.put(&path(part), bytes.into()));
    let own = |part: i64| file(1000 * part..1000 * (part + 1));
    let open = |path: &str| {
        let bucket = Bucket { store: store.clone(), runtime: runtime.handle().clone() };
        Loader::from_store(bucket, [path], LoaderOptions::new(100).window(100))
    };
    for part in 0..20 {
        put(part, own(part)?)?;
    }
    for (path, batches) in [("rust/", 200), ("rust/part=1?", 100), ("rust/part=03/a b.parquet", 10)]
    {
        assert_eq!(open(path)?.num_batches(), Some(batches), "{path}");
    }
    assert!(open("rust/nothing").unwrap_err().to_string().contains("no Parquet or Arrow files"));

    for replacement in [Some(file((0..1000).map(|it| -it))?), Some(own(7)?[..100].to_vec()), None] {
        let (mut loader, mut ids) = (open("rust")?, Vec::new());
        match replacement {
            Some(bytes) => put(7, bytes).map(drop)?,
            None => runtime.block_on(store.delete(&path(7)))?,
        }
        let message = read_on(&mut loader, &mut ids).unwrap_err().to_string();
        assert!(message.contains("part=07/a b.parquet"), "{message}");
        assert_eq!(ids.len(), 7000);
        put(7, own(7)?)?;
        read_on(&mut loader, &mut ids)?;
        assert_eq!(ids, Vec::from_iter(0..20_000));
    }
    Ok(())
}
