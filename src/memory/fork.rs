//! Keeps our locks usable in a forked child.
//!
//! A child has only the thread that forked, so a lock held by any other would stay locked for
//! good. The forking thread therefore takes every lock first, and both processes release them.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, PoisonError, RwLock};

/// Some locks that a fork has to wait for.
#[cfg_attr(any(miri, not(unix)), allow(dead_code))]
pub(super) trait ForkLocks: 'static {
    /// Whether the handlers for these have been installed. Not a `Once`, which is itself a lock that
    /// a fork could leave locked.
    fn installed() -> &'static AtomicBool;

    /// Takes them all, until the result is dropped.
    fn lock_all() -> Box<dyn Any>;
}

pub(super) struct Gate;

impl ForkLocks for Gate {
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

/// Has every fork that starts later wait for these locks.
///
/// A thread must not take a lock before the handlers are there, and cannot wait for another thread to
/// install them. So threads that race each install them, and only the first handler of a fork locks.
#[inline]
pub(super) fn install_handlers<L: ForkLocks>() {
    #[cfg(all(unix, not(miri)))]
    {
        use std::any::TypeId;
        use std::cell::RefCell;
        use std::mem::ManuallyDrop;
        use std::sync::atomic::Ordering;

        type Guards = Vec<(TypeId, Box<dyn Any>)>;
        thread_local! {
            // Without a destructor, so that it can be used at any point of a thread's life.
            static HELD: RefCell<ManuallyDrop<Guards>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
        }
        extern "C" fn take<L: ForkLocks>() {
            HELD.with_borrow_mut(|held| {
                if held.iter().all(|(locks, _)| *locks != TypeId::of::<L>()) {
                    held.push((TypeId::of::<L>(), L::lock_all()));
                }
            });
        }
        extern "C" fn release() {
            drop(ManuallyDrop::into_inner(HELD.take()));
        }

        if !L::installed().load(Ordering::Acquire) {
            // SAFETY: the handlers take no arguments, do not unwind, and live as long as the library.
            let status =
                unsafe { libc::pthread_atfork(Some(take::<L>), Some(release), Some(release)) };
            L::installed().fetch_or(status == 0, Ordering::Release);
        }
    }
}
