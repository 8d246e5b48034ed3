//! The wrapper that hands a refused input back.

use std::fmt;

use arrow_schema::ArrowError;

use super::Error;

/// Unwraps a result, or returns its error together with the call's input.
macro_rules! or_reject {
    ($result:expr, $input:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err($crate::error::Error::reject(error, $input)),
        }
    };
}
pub(crate) use or_reject;

impl Error {
    /// Pairs this error with the input that it refuses.
    #[cold]
    pub(crate) fn reject<T>(self, input: T) -> Rejected<T> {
        Rejected::new(input, self)
    }
}

/// The error of a call that consumes its input: the cause, and the input back.
///
/// `?` turns it into an [`Error`], an [`ArrowError`] or a boxed error. Its message is the cause's, after the
/// name of the column and the buffer if the input has several.
///
/// ```
/// use arrow_device::{DeviceBuffer, Error};
///
/// let buffer = DeviceBuffer::from_vec(vec![1_u8, 2, 3]);
/// let other = buffer.clone();
/// let rejected = buffer.into_vec::<u8>().unwrap_err();
/// assert!(matches!(rejected.error(), Error::Shared));
///
/// drop(other);
/// assert_eq!(rejected.into_inner().into_vec::<u8>()?, [1, 2, 3]);
/// # Ok::<(), Error>(())
/// ```
pub struct Rejected<T>(Box<Refusal<T>>);

struct Refusal<T> {
    input: T,
    error: Error,
    /// Which part of the input the error is about, if the error itself cannot say.
    context: Option<String>,
}

impl<T> Rejected<T> {
    /// For a consuming call of your own that hands its input back.
    ///
    /// ```
    /// use arrow_device::{Error, Rejected, Tensor};
    ///
    /// fn into_gray(image: Tensor) -> Result<Vec<u8>, Rejected<Tensor>> {
    ///     if image.rank() != 2 {
    ///         return Err(Rejected::new(image, Error::External("a gray image has two axes".into())));
    ///     }
    ///     image.into_vec()
    /// }
    /// assert_eq!(into_gray(Tensor::from(vec![0_u8; 3])).unwrap_err().into_inner().shape(), [3]);
    /// ```
    #[cold]
    pub fn new(input: T, error: Error) -> Self {
        Self(Box::new(Refusal { input, error, context: None }))
    }

    /// Why the input was refused.
    pub fn error(&self) -> &Error {
        &self.0.error
    }

    /// The input.
    pub fn into_inner(self) -> T {
        self.0.input
    }

    /// The input and the cause.
    pub fn into_parts(self) -> (T, Error) {
        (self.0.input, self.0.error)
    }

    pub(crate) fn map<U>(self, restore: impl FnOnce(T) -> U) -> Rejected<U> {
        let Refusal { input, error, context } = *self.0;
        Rejected(Box::new(Refusal { input: restore(input), error, context }))
    }

    /// Starts the message with `context`.
    pub(crate) fn within(mut self, context: String) -> Self {
        self.0.context = Some(context);
        self
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Rejected");
        fields.field("error", self.error());
        self.0.context.iter().for_each(|context| _ = fields.field("context", context));
        fields.finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.context.iter().try_for_each(|context| write!(f, "{context}: "))?;
        self.error().fmt(f)
    }
}

impl<T> std::error::Error for Rejected<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error().source()
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.into_parts().1
    }
}

impl<T> From<Rejected<T>> for ArrowError {
    fn from(rejected: Rejected<T>) -> Self {
        Error::from(rejected).into()
    }
}
