use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

pin_project_lite::pin_project! {
    /// Gives the output of `work`, or `None` if `limit` ends first. `limit` is polled only while `work`
    /// is pending.
    ///
    /// An `async fn` would keep room for `work` twice, as its argument and as what it awaits. Each call
    /// passes through several such layers, and would spend its time being copied.
    pub(super) struct Race<Work, Limit> {
        #[pin]
        pub(super) work: Work,
        #[pin]
        pub(super) limit: Limit,
    }
}

impl<Work: Future, Limit: Future<Output = ()>> Future for Race<Work, Limit> {
    type Output = Option<Work::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.work.poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => this.limit.poll(cx).map(|()| None),
        }
    }
}

pin_project_lite::pin_project! {
    /// Stays pending, and leaves `work` alone, once the flag is set.
    pub(super) struct Unless<'a, Work> {
        pub(super) is_stopped: &'a AtomicBool,
        #[pin]
        pub(super) work: Work,
    }
}

impl<Work: Future> Future for Unless<'_, Work> {
    type Output = Work::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.is_stopped.load(Ordering::SeqCst) {
            true => Poll::Pending,
            false => self.project().work.poll(cx),
        }
    }
}
