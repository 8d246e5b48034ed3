//! S3, Google Cloud Storage or Azure, as the loader's `Store`.

use std::ops::Range;
use std::sync::Arc;

use arrow_device::Error;
use arrow_device::bytes::Bytes;
use arrow_device::loader::Store;
use futures::TryStreamExt;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, path::Path};

/// The loader blocks, so inside `runtime` make and iterate it with `spawn_blocking`.
pub struct Bucket {
    pub store: Arc<dyn ObjectStore>,
    /// One with worker threads.
    pub runtime: tokio::runtime::Handle,
}

impl Bucket {
    fn wait<T>(&self, call: impl Future<Output = object_store::Result<T>>) -> Result<T, Error> {
        self.runtime.block_on(call).map_err(|error| Error::External(error.into()))
    }
}

impl Store for Bucket {
    fn list(&self, path: &str) -> Result<Vec<String>, Error> {
        self.wait(async {
            let path = Path::parse(path)?;
            let mut files: Vec<_> = self.store.list(Some(&path)).try_collect().await?;
            if files.is_empty() {
                match self.store.head(&path).await {
                    Err(object_store::Error::NotFound { .. }) => {}
                    file => files.push(file?),
                }
            }
            Ok(files.into_iter().map(|file| file.location.into()).collect())
        })
    }

    fn head(&self, file: &str) -> Result<(u64, String), Error> {
        let found = self.wait(async { self.store.head(&Path::parse(file)?).await })?;
        Ok((found.size, found.e_tag.unwrap_or_else(|| "*".into())))
    }

    fn read(&self, file: &str, version: &str, bytes: Range<u64>) -> Result<Bytes, Error> {
        // `get_range` cannot ask for a version.
        let options = GetOptions::new().with_range(Some(bytes)).with_if_match(Some(version));
        self.wait(async { self.store.get_opts(&Path::parse(file)?, options).await?.bytes().await })
    }
}
