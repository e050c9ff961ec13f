//! Things that outlive one test's runtime.

use std::sync::{LazyLock, OnceLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::{Builder, Runtime};

pub(crate) static BACKGROUND: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime"));

/// A value made once for all the tests of a binary; see [`shared!`](crate::shared).
///
/// A driver client belongs to the runtime that made it, so each test makes its own.
pub struct Shared<T: 'static>(
    OnceLock<futures::future::Shared<BoxFuture<'static, Result<&'static T, String>>>>,
);

impl<T: Send + Sync> Shared<T> {
    pub const fn new() -> Self {
        Shared(OnceLock::new())
    }

    pub async fn get(&self, start: impl Future<Output = T> + Send + 'static) -> &'static T {
        let made = self.0.get_or_init(|| {
            let task = BACKGROUND.spawn(async { &*Box::leak(Box::new(start.await)) });
            task.map(|made| made.map_err(|failure| failure.to_string())).boxed().shared()
        });
        made.clone().await.unwrap_or_else(|failure| panic!("the shared set-up failed: {failure}"))
    }
}

impl<T: Send + Sync> Default for Shared<T> {
    fn default() -> Self {
        Shared::new()
    }
}
