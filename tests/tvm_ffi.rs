//! Our allocator inside the real tvm-ffi runtime, which `.ci/deep` installs.
#![cfg(unix)]

use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use arrow_device::{DType, Pool, env};
use dlpark::ffi::{DLDevice, DLPackManagedTensorAllocator, DLTensor};

type SetAllocator = unsafe extern "C" fn(
    DLPackManagedTensorAllocator,
    c_int,
    *mut DLPackManagedTensorAllocator,
) -> c_int;
type Allocate = unsafe extern "C" fn(*mut DLTensor, *mut *mut c_void) -> c_int;
type Release = unsafe extern "C" fn(*mut c_void) -> c_int;

#[test]
#[ignore = "needs TVM_FFI_LIBRARY"]
fn tvm_ffi_allocates_from_our_pool_and_releases_once() {
    let path = CString::new(std::env::var("TVM_FFI_LIBRARY").unwrap()).unwrap();
    let pool = Arc::new(Pool::new(1 << 20));
    let mut shape = [16_i64, 16];
    let mut prototype = DLTensor {
        ndim: 2,
        shape: shape.as_mut_ptr(),
        dtype: DType::F32.to_dlpack(),
        device: DLDevice::CPU,
        ..Default::default()
    };
    // SAFETY: these are tvm-ffi's C functions, with the types and arguments of its headers.
    env::with_allocator(Some(pool.clone()), || unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        let symbol = |name: &std::ffi::CStr| {
            Some(libc::dlsym(library, name.as_ptr())).filter(|symbol| !symbol.is_null()).unwrap()
        };
        let set = std::mem::transmute::<*mut c_void, SetAllocator>(symbol(
            c"TVMFFIEnvSetDLPackManagedTensorAllocator",
        ));
        let allocate =
            std::mem::transmute::<*mut c_void, Allocate>(symbol(c"TVMFFIEnvTensorAlloc"));
        let release = std::mem::transmute::<*mut c_void, Release>(symbol(c"TVMFFIObjectDecRef"));

        let mut tensor = null_mut();
        assert_eq!(set(env::dlpack_allocator(), 0, null_mut()), 0);
        assert_eq!(allocate(&raw mut prototype, &raw mut tensor), 0);
        assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (1024, 0));
        assert_eq!(release(tensor), 0);
        assert_eq!(
            (pool.stats().used_bytes, pool.stats().idle_bytes, pool.stats().misses),
            (0, 1024, 1)
        );

        assert_ne!(env::with_allocator(None, || allocate(&raw mut prototype, &raw mut tensor)), 0);
    });
}
