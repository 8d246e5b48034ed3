//! Stopping a panic before it reaches C or Python. The panic hook has reported it by then.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// The result of `body`, or the text of its panic.
pub(crate) fn catch<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message").into();
        // The payload's own drop can panic, and then that panic's could too.
        _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
        text
    })
}

/// Drops a value that may run the user's code.
pub(crate) fn drop_quietly<T>(value: T) {
    _ = catch(|| drop(value));
}
