//! Forking while threads first use the crate. It needs a process of its own.
#![cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]

use std::ffi::{c_int, c_void};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use arrow_device::DeviceBuffer;

type Handler = Option<unsafe extern "C" fn()>;

unsafe extern "C" {
    fn __register_atfork(
        prepare: Handler,
        parent: Handler,
        child: Handler,
        _: *mut c_void,
    ) -> c_int;
}

static STALLS: AtomicBool = AtomicBool::new(false);
static STALLED: Barrier = Barrier::new(2);
static INSTALLED: AtomicUsize = AtomicUsize::new(0);

/// Takes the place of glibc's, so that the test can hold one thread just before its handlers are there.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> c_int {
    if STALLS.swap(false, SeqCst) {
        STALLED.wait();
        STALLED.wait();
    }
    INSTALLED.fetch_add(1, SeqCst);
    // SAFETY: this is the call that glibc's own makes.
    unsafe { __register_atfork(prepare, parent, child, std::ptr::null_mut()) }
}

/// Takes the registry's lock, and tells whether the `Vec` came back.
fn round_trip() -> bool {
    let arrow = DeviceBuffer::from_vec(vec![7_u8]).into_arrow().unwrap();
    DeviceBuffer::from(arrow).into_vec::<u8>().is_ok()
}

#[test]
fn no_lock_is_taken_before_a_fork_would_wait_for_it() {
    let before = INSTALLED.load(SeqCst);
    STALLS.store(true, SeqCst);
    let first = std::thread::spawn(round_trip);
    STALLED.wait();
    assert!(round_trip());
    let installed = INSTALLED.load(SeqCst) - before;
    STALLED.wait();
    assert!(first.join().unwrap());
    assert_eq!(installed, 1);

    // Both threads have installed the handlers, and the second of those must not lock again.
    // SAFETY: the child uses only the crate and the allocator, which both serve a forked child.
    let status = unsafe {
        libc::alarm(60);
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(c_int::from(!round_trip()));
        }
        libc::waitpid(child, &raw mut status, 0);
        status
    };
    assert_eq!(status, 0);
    assert!(round_trip());
}
