//! Builds and loads the stand-in driver, where unmodified cudarc finds it.
#![allow(dead_code, unreachable_pub, reason = "each test file uses a part")]

use std::ffi::{CStr, CString, c_char};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

type Control = unsafe extern "C" fn(*const c_char, i64) -> u64;

/// Set before the first use, it makes the stand-in a driver from before CUDA 12.5 that refuses our PTX.
pub static IS_OLD: AtomicBool = AtomicBool::new(false);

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
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stand_in/build");
        let old = IS_OLD.load(Ordering::Relaxed).then_some("--old");
        let mut build = Command::new(script);
        let built = build
            .arg(env!("CARGO_TARGET_TMPDIR"))
            .args(old)
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        assert!(
            built.status.success(),
            "the stand-in driver did not build; it needs g++ and python3"
        );
        let path = CString::new(built.stdout.trim_ascii_end()).unwrap();
        // SAFETY: the library has initialisers that only list its kernels.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
        loaded().expect("the stand-in is loaded")
    })
}

pub fn set(command: &CStr, value: i64) -> u64 {
    // SAFETY: the command is a C string.
    unsafe { control()(command.as_ptr(), value) }
}

/// A count: `allocations`, `events`, `queued`, `violations`, the bytes `downloaded`, the `instructions`
/// executed, or the calls whose names start so. A launch also counts as "kernel NAME".
pub fn count(what: &CStr) -> u64 {
    set(what, 0)
}

/// How much a count grows during `body`.
pub fn during<R>(what: &CStr, body: impl FnOnce() -> R) -> (u64, R) {
    let (before, result) = (count(what), body());
    (count(what) - before, result)
}
