//! Adds context to errors, while each crate keeps its own error type.

use std::error::Error;
use std::{io, iter};

/// How an error type holds a lower layer's error together with the action that failed.
///
/// Keep the cause as a typed field, so that callers can match on it.
pub trait Wrap<Cause> {
    /// `action` completes the sentence "cannot ...".
    fn wrap(action: String, cause: Cause) -> Self;
}

/// Defines the trait `Context` and the function `blocking` for one crate's error type.
///
/// `result.doing("open the log")` then works for every cause that the type can [`Wrap`].
/// This is a macro because `?` cannot infer the error type that a generic method returns.
#[macro_export]
macro_rules! error_helpers {
    ($error:ty) => {
        /// Says what was being done when a lower layer failed.
        pub(crate) trait Context<T> {
            /// `action` completes the sentence "cannot ...".
            fn doing(self, action: impl ::std::fmt::Display) -> ::std::result::Result<T, $error>;
        }

        impl<T, Cause> Context<T> for ::std::result::Result<T, Cause>
        where
            $error: $crate::Wrap<Cause>,
        {
            fn doing(self, action: impl ::std::fmt::Display) -> ::std::result::Result<T, $error> {
                self.map_err(|cause| $crate::Wrap::wrap(action.to_string(), cause))
            }
        }

        /// Runs blocking work off the async threads. It runs to its end even if the caller gives up.
        #[allow(dead_code, reason = "not every crate has blocking work")]
        pub(crate) async fn blocking<T: Send + 'static>(
            work: impl FnOnce() -> ::std::result::Result<T, $error> + Send + 'static,
        ) -> ::std::result::Result<T, $error> {
            $crate::blocking(work).await.doing("finish a background task")?
        }
    };
}

/// Runs blocking work off the async threads. It runs to its end even if the caller gives up.
/// The error says that the work panicked, or that the runtime is shutting down.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    // With the closure boxed, tokio's task code is compiled once for each `T`, not for each caller.
    let work: Box<dyn FnOnce() -> T + Send> = Box::new(work);
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)
}

/// The messages of an error and of all its sources, joined with ": ".
pub fn error_chain(error: &dyn Error) -> String {
    let chain = iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// The innermost source of an error, or the error itself if it has none.
pub fn root_cause(error: &dyn Error) -> &dyn Error {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}

#[cfg(test)]
mod tests {
    use std::{fmt, io};

    #[derive(Debug)]
    pub(crate) struct Failure(String, io::Error);

    impl crate::Wrap<io::Error> for Failure {
        fn wrap(action: String, cause: io::Error) -> Self {
            Self(action, cause)
        }
    }

    impl fmt::Display for Failure {
        fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(formatter, "cannot {}", self.0)
        }
    }

    impl std::error::Error for Failure {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.1)
        }
    }

    crate::error_helpers!(Failure);

    #[test]
    fn context_keeps_the_action_and_the_typed_cause() {
        let full = io::Error::new(io::ErrorKind::StorageFull, "no room");
        let failure = Err::<(), _>(full).doing("write").unwrap_err();
        assert_eq!(failure.1.kind(), io::ErrorKind::StorageFull);
        assert_eq!(crate::error_chain(&failure), "cannot write: no room");
        assert_eq!(crate::root_cause(&failure).to_string(), "no room");
    }

    #[tokio::test]
    async fn a_panic_in_blocking_work_is_an_error() {
        assert_eq!(blocking(|| Ok(7)).await.unwrap(), 7);
        let failure = blocking::<()>(|| panic!("broken")).await.unwrap_err();
        assert_eq!(failure.0, "finish a background task");
    }
}
