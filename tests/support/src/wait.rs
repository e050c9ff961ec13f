//! Waiting for a condition, with a deadline that a loaded machine still meets.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `check` is true: `eventually("the copy is gone", || async { count().await == 0 }).await`.
pub async fn eventually<F: Future<Output = bool>>(what: &str, mut check: impl FnMut() -> F) {
    eventually_ok(what, || {
        let holds = check();
        async move { holds.await.then_some(()).ok_or("it was false") }
    })
    .await
}

/// Polls until `attempt` succeeds. On giving up, shows its last error.
pub async fn eventually_ok<T, E: Debug, F: Future<Output = Result<T, E>>>(
    what: &str,
    mut attempt: impl FnMut() -> F,
) -> T {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(5);
    let mut last = String::from("no attempt ended");
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return value,
            Ok(Err(error)) => last = format!("{error:?}"),
            Err(_) => break,
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
    }
    panic!("waited {PATIENCE:?} for this in vain: {what}; last: {last}");
}
