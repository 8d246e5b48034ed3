//! Keeps our locks usable in a forked child.
//!
//! A child has only the thread that forked, so a lock held by any other would stay locked for
//! good. The forking thread therefore takes every lock first, and both processes release them.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, PoisonError, RwLock};

/// Some locks that a fork has to wait for.
#[cfg_attr(any(miri, not(unix)), allow(dead_code))]
pub(super) trait Locks {
    /// Whether the handlers for these have been installed. Not a `Once`, which is itself a lock that
    /// a fork could leave locked.
    fn installed() -> &'static AtomicBool;

    /// Takes them all, until the result is dropped.
    fn lock_all() -> Box<dyn Any>;
}

struct Gate;

impl Locks for Gate {
    fn installed() -> &'static AtomicBool {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        &INSTALLED
    }

    fn lock_all() -> Box<dyn Any> {
        Box::new(GATE.write().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Held for reading around every [`Lock`], of which there can be any number.
static GATE: RwLock<()> = RwLock::new(());

/// A mutex that is never held across a fork. Its closures must not take another.
#[derive(Debug, Default)]
pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub(crate) fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        install_handlers::<Gate>();
        let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
        body(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Has every later fork wait for these locks.
#[inline]
pub(super) fn install_handlers<L: Locks>() {
    #[cfg(all(unix, not(miri)))]
    {
        use std::cell::Cell;
        use std::mem::ManuallyDrop;
        use std::sync::atomic::Ordering;

        thread_local! {
            // Without a destructor, so that it can be used at any point of a thread's life.
            static HELD: Cell<Option<ManuallyDrop<Box<dyn Any>>>> = const { Cell::new(None) };
        }
        extern "C" fn take<L: Locks>() {
            let earlier = HELD.take().map(ManuallyDrop::into_inner);
            HELD.set(Some(ManuallyDrop::new(Box::new((L::lock_all(), earlier)))));
        }
        extern "C" fn release() {
            drop(HELD.take().map(ManuallyDrop::into_inner));
        }

        if !L::installed().load(Ordering::Relaxed) && !L::installed().swap(true, Ordering::Relaxed)
        {
            // SAFETY: the handlers take no arguments, do not unwind, and live as long as the library.
            unsafe { libc::pthread_atfork(Some(take::<L>), Some(release), Some(release)) };
        }
    }
}
