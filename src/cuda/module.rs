//! Loading PTX on a device, and launching its kernels.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_void};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::{CudaStream as Stream, sys};

use super::context::{context, enter};
use super::driver::{load_module, module_function};
use super::status::{check, check_code};
use crate::error::{Error, Result};

/// Some of the crate's kernels on one device. They stay loaded for as long as the process lives.
pub(crate) struct Module {
    /// The addresses of its handle, and of those of the kernels that have been launched.
    handle: usize,
    functions: Mutex<HashMap<String, usize>>,
}

/// The codes with which a driver says that it cannot compile this PTX, or any.
const REFUSALS: [u32; 7] = [200, 209, 218, 221, 222, 223, NOT_SUPPORTED];
const NOT_SUPPORTED: u32 = 801;

/// A module, or the code and the log with which the driver has refused it.
type Loaded = Result<Module, (u32, String)>;

impl Module {
    /// Loads `ptx`, unless that has been tried.
    pub(crate) fn get(ordinal: u32, ptx: &'static str) -> Result<&'static Self> {
        static LOADED: Mutex<BTreeMap<(u32, usize), &'static Loaded>> = Mutex::new(BTreeMap::new());
        let context = context(ordinal)?;
        let loaded = match LOADED
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry((ordinal, ptx.as_ptr().addr()))
        {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => {
                *slot.insert(Box::leak(Box::new(enter(&context, || Self::load(ptx))?)))
            }
        };
        loaded
            .as_ref()
            .map_err(|(code, log)| Error::KernelsRefused { code: *code, log: log.clone() })
    }

    fn load(ptx: &str) -> Result<Loaded> {
        let ptx = CString::new(ptx).expect("it is text");
        let Some((load, _)) = load_module().zip(module_function()) else {
            return Ok(Err((NOT_SUPPORTED, "it cannot load PTX".into())));
        };
        // `cuda.h` numbers the options: a buffer for the log of errors, and its size.
        let (mut module, mut log, mut options) =
            (std::ptr::null_mut(), vec![0_u8; 16 << 10], [5, 6]);
        let mut values = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len())];
        // SAFETY: a context is current, the text ends in a 0, and each pointer is valid for what the driver writes.
        let code = unsafe {
            load(&raw mut module, ptx.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
        };
        if REFUSALS.contains(&code) {
            return Ok(Err((
                code,
                CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into(),
            )));
        }
        check_code("cuModuleLoadDataEx", code)?;
        Ok(Ok(Self { handle: module.expose_provenance(), functions: Mutex::default() }))
    }

    fn function(&self, name: &str) -> Result<sys::CUfunction> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&known) = functions.get(name) {
            return Ok(std::ptr::with_exposed_provenance_mut(known));
        }
        let (find, text) =
            module_function().zip(CString::new(name).ok()).expect("the module has been loaded");
        let (mut function, module) =
            (std::ptr::null_mut(), std::ptr::with_exposed_provenance_mut(self.handle));
        // SAFETY: the module is live, the name ends in a 0, and the pointer is valid for a write.
        check_code("cuModuleGetFunction", unsafe {
            find(&raw mut function, module, text.as_ptr())
        })?;
        functions.insert(name.into(), function.expose_provenance());
        Ok(function)
    }

    /// Queues the kernel of this name, in `blocks` of `threads`.
    ///
    /// # Safety
    /// The stream's context is current and is this module's. `argument` is what the kernel takes, and
    /// the memory that the kernel reaches through it stays valid and ordered until it has run.
    pub(crate) unsafe fn launch(
        &self,
        stream: &Stream,
        kernel: &str,
        [blocks, threads]: [u32; 2],
        argument: &[u8],
    ) -> Result<()> {
        // As one buffer, the driver checks the argument's size. `cuda.h` numbers the list's keys.
        let (key, size) = (std::ptr::without_provenance_mut::<c_void>, argument.len());
        let (buffer, size) = (argument.as_ptr().cast_mut(), (&raw const size).cast_mut());
        let mut extra = [key(1), buffer.cast(), key(2), size.cast(), key(0)];
        let function = self.function(kernel)?;
        let (stream, no_list) = (stream.cu_stream(), std::ptr::null_mut());
        // SAFETY: passed on from the caller. The driver copies the argument before it returns.
        let status = unsafe {
            let extra = extra.as_mut_ptr();
            sys::cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, no_list, extra)
        };
        check("cuLaunchKernel", status.result())
    }
}
