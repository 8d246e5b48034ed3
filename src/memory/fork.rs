//! Keeps our locks usable in a forked child.
//!
//! A child has only the thread that forked, so a lock held by any other would stay locked for
//! good. The forking thread therefore takes every lock first, and both processes release them.

use std::sync::{Mutex, PoisonError, RwLock};

/// Held for reading around every [`Lock`], of which there can be any number.
static GATE: RwLock<()> = RwLock::new(());

/// A mutex that is never held across a fork. Its closures must not take another.
#[derive(Debug, Default)]
pub(super) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub(super) fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        install_handlers();
        let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
        body(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[cfg(any(miri, not(unix)))]
pub(super) fn install_handlers() {}

#[cfg(all(unix, not(miri)))]
#[inline]
pub(super) fn install_handlers() {
    use std::any::Any;
    use std::cell::Cell;
    use std::mem::ManuallyDrop;
    use std::sync::atomic::{AtomicBool, Ordering};

    thread_local! {
        // Without a destructor, so that it can be used at any point of a thread's life.
        static HELD: Cell<Option<ManuallyDrop<Box<dyn Any>>>> = const { Cell::new(None) };
    }
    extern "C" fn take_locks() {
        let gate = GATE.write().unwrap_or_else(PoisonError::into_inner);
        HELD.set(Some(ManuallyDrop::new(Box::new((gate, super::registry::lock_all())))));
    }
    extern "C" fn release_locks() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }

    // Not a `Once`, which is itself a lock that a fork could strand.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Ordering::Relaxed) && !INSTALLED.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers take no arguments, do not unwind, and live as long as the library.
        unsafe { libc::pthread_atfork(Some(take_locks), Some(release_locks), Some(release_locks)) };
    }
}
