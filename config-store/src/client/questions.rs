//! The questions that other members ask this one.

use std::collections::HashMap;

use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::question::{Answer, Question};
use crate::rpc::{Link, ToNode};

/// Questions past this many unread ones are dropped, and so asked again later.
const UNREAD: usize = 1024;

pub struct Questions(mpsc::Receiver<Asked>);

impl Questions {
    /// When this returns, the member's catalog is at least as new as the asker's was.
    /// `None` once the membership is gone.
    pub async fn next(&mut self) -> Option<Asked> {
        self.0.recv().await
    }
}

/// A question that is dropped without an answer is asked again.
pub struct Asked {
    pub question: Question,
    reply: Reply,
}

struct Reply {
    link: Link,
    number: u64,
    answer: Option<Answer>,
    /// Cancelled when no answer is wanted any more.
    over: CancellationToken,
}

impl Asked {
    pub fn answer(mut self, answer: Answer) {
        self.reply.answer = Some(answer);
    }

    /// Resolves when the asker has given up, or the connection broke and the question will come again.
    pub async fn cancelled(&self) {
        self.reply.over.cancelled().await;
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.over.is_cancelled() {
            self.link.tell(ToNode::Answer(self.number, self.answer.take()));
            self.over.cancel();
        }
    }
}

pub(super) struct Asker {
    queue: mpsc::Sender<Asked>,
    open: HashMap<u64, DropGuard>,
}

pub(super) fn channel() -> (Asker, Questions) {
    let (queue, questions) = mpsc::channel(UNREAD);
    (Asker { queue, open: HashMap::new() }, Questions(questions))
}

impl Asker {
    pub fn ask(&mut self, link: &Link, number: u64, question: Question) {
        let over = CancellationToken::new();
        self.open.retain(|_, open| !open.token().is_cancelled());
        self.open.insert(number, over.clone().drop_guard());
        let reply = Reply { link: link.clone(), number, answer: None, over };
        self.queue.try_send(Asked { question, reply }).ok();
    }

    pub fn withdraw(&mut self, number: u64) {
        self.open.remove(&number);
    }

    pub fn withdraw_all(&mut self) {
        self.open.clear();
    }
}
