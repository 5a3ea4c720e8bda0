use std::pin::Pin;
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
