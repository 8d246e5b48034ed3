//! Builds and loads the stand-in driver, where unmodified cudarc finds it.
#![allow(dead_code, unreachable_pub, reason = "each test file uses a part")]

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

type Control = unsafe extern "C" fn(*const c_char, i64) -> u64;

/// The way into the stand-in, if that is the driver which `libcuda.so` now names.
pub fn loaded() -> Option<Control> {
    // SAFETY: the symbol, if there is one, has this type.
    unsafe {
        let library = [c"libcuda.so", c"libcuda.so.1"]
            .map(|name| libc::dlopen(name.as_ptr(), libc::RTLD_NOW))
            .into_iter()
            .find(|library| !library.is_null())?;
        std::mem::transmute::<*mut libc::c_void, Option<Control>>(libc::dlsym(
            library,
            c"stand_in".as_ptr(),
        ))
    }
}

/// A library that is open already answers to its soname, ahead of any real driver.
fn control() -> Control {
    static CONTROL: OnceLock<Control> = OnceLock::new();
    *CONTROL.get_or_init(|| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let library = folder.path().join("libcuda.so");
        let built = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
            .args([
                "--edition=2024",
                "--crate-type=cdylib",
                "-Copt-level=1",
                "-Clink-arg=-Wl,-soname,libcuda.so",
                "-o",
            ])
            .args([
                library.clone(),
                PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/stand_in/libcuda.rs"),
            ])
            .status();
        assert!(built.unwrap().success(), "the stand-in driver did not build");
        let path = CString::new(library.into_os_string().into_encoded_bytes()).unwrap();
        // SAFETY: the library has no initialisers of its own.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
        loaded().expect("the stand-in is loaded")
    })
}

pub fn set(command: &CStr, value: i64) -> u64 {
    // SAFETY: the command is a C string.
    unsafe { control()(command.as_ptr(), value) }
}

/// A count: `allocations`, `events`, `queued`, `violations`, or the calls whose names start so.
pub fn count(what: &CStr) -> u64 {
    set(what, 0)
}

/// How much a count grows during `body`.
pub fn during<R>(what: &CStr, body: impl FnOnce() -> R) -> (u64, R) {
    let (before, result) = (count(what), body());
    (count(what) - before, result)
}
