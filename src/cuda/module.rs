//! Loading PTX on a device, and launching its kernels.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::{CudaStream as Stream, sys};

use super::context::{context, enter};
use super::driver::{load_module, module_function};
use super::status::{check, check_code};
use crate::error::{Error, Result};

/// The crate's kernels on one device. They stay loaded for as long as the process lives.
pub(crate) struct Module {
    /// The handles' addresses, in the order of their names.
    functions: Vec<usize>,
}

/// The codes with which a driver says that it cannot compile this PTX, or any.
const REFUSALS: [u32; 7] = [200, 209, 218, 221, 222, 223, 801];

impl Module {
    /// Loads `ptx`, which has to be the same in each call. `None` if the driver refuses it.
    pub(crate) fn get(ordinal: u32, ptx: &CStr, names: &[&CStr]) -> Result<Option<&'static Self>> {
        static LOADED: Mutex<BTreeMap<u32, Option<&'static Module>>> = Mutex::new(BTreeMap::new());
        let context = context(ordinal)?;
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&module) = loaded.get(&ordinal) {
            return Ok(module);
        }
        let module = match enter(&context, || Self::load(ptx, names)) {
            Err(Error::Cuda { code, .. }) if REFUSALS.contains(&code) => None,
            module => module?.map(|module| &*Box::leak(Box::new(module))),
        };
        Ok(*loaded.entry(ordinal).or_insert(module))
    }

    fn load(ptx: &CStr, names: &[&CStr]) -> Result<Option<Self>> {
        let Some((load, find)) = load_module().zip(module_function()) else { return Ok(None) };
        let mut module = std::ptr::null_mut();
        // SAFETY: a context is current, the text ends in a 0, and the pointer is valid for a write.
        check_code("cuModuleLoadData", unsafe { load(&raw mut module, ptx.as_ptr().cast()) })?;
        let function = |name: &&CStr| {
            let mut function = std::ptr::null_mut();
            // SAFETY: the module is live, and the rest is as above.
            let code = unsafe { find(&raw mut function, module, name.as_ptr()) };
            check_code("cuModuleGetFunction", code).map(|()| function.expose_provenance())
        };
        let functions = names.iter().map(function).collect::<Result<_>>();
        if functions.is_err() {
            // SAFETY: nothing has been launched from the module.
            _ = unsafe { sys::cuModuleUnload(module) };
        }
        Ok(Some(Self { functions: functions? }))
    }

    /// Queues the kernel that has this position among the names, in `blocks` of `threads`.
    ///
    /// # Safety
    /// The stream's context is current and is this module's. `argument` is what the kernel takes, and
    /// the memory that the kernel reaches through it stays valid and ordered until it has run.
    pub(crate) unsafe fn launch(
        &self,
        stream: &Stream,
        kernel: usize,
        [blocks, threads]: [u32; 2],
        argument: &[u8],
    ) -> Result<()> {
        // As one buffer, the driver checks the argument's size. `cuda.h` numbers the list's keys.
        let (key, size) = (std::ptr::without_provenance_mut::<c_void>, argument.len());
        let (buffer, size) = (argument.as_ptr().cast_mut(), (&raw const size).cast_mut());
        let mut extra = [key(1), buffer.cast(), key(2), size.cast(), key(0)];
        let function = std::ptr::with_exposed_provenance_mut(self.functions[kernel]);
        let (stream, no_list) = (stream.cu_stream(), std::ptr::null_mut());
        // SAFETY: passed on from the caller. The driver copies the argument before it returns.
        let status = unsafe {
            let extra = extra.as_mut_ptr();
            sys::cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, no_list, extra)
        };
        check("cuLaunchKernel", status.result())
    }
}
