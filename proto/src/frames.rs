//! A batch on its way out. Each frame is made only when the connection has room for it, so a large
//! unit that goes to a whole fleet at once costs a few words per object and cluster.

use std::{collections::VecDeque, mem};

use prost::Message;

use crate::{
    Clause,
    wire::{self, change::Change},
};

/// A frame is closed once it holds this much, and no part of an object is larger. Each connection
/// keeps a buffer of the size of its largest frame.
pub const FRAME_BYTES: usize = 8 * 1024;

#[derive(Debug, Default)]
pub struct Frames {
    items: VecDeque<Item>,
    json_bytes: usize,
    /// How much of the first item's JSON has gone out in parts.
    sent_bytes: usize,
    /// They go with the commit.
    pub(crate) orders: Option<wire::Orders>,
}

#[derive(Debug)]
enum Item {
    Put(Clause),
    Other(Box<Change>),
}

impl Frames {
    /// The size of all the objects in the batch, until its last frame has been taken.
    pub fn json_bytes(&self) -> usize {
        self.json_bytes
    }

    pub(crate) fn put(&mut self, clause: Clause) {
        self.json_bytes += clause.manifest.json().len();
        self.items.push_back(Item::Put(clause));
    }

    pub(crate) fn push(&mut self, change: Change) {
        self.items.push_back(Item::Other(Box::new(change)));
    }

    fn next_change(&mut self) -> Option<Change> {
        let clause = match self.items.pop_front()? {
            Item::Other(change) => return Some(*change),
            Item::Put(clause) => clause,
        };
        let json = clause.manifest.json().slice(self.sent_bytes..);
        if json.len() <= FRAME_BYTES {
            self.sent_bytes = 0;
            return Some(Change::Put(wire::Clause { json, ..clause.to_wire() }));
        }
        self.sent_bytes += FRAME_BYTES;
        self.items.push_front(Item::Put(clause));
        Some(Change::JsonPart(json.slice(..FRAME_BYTES)))
    }
}

impl Iterator for Frames {
    type Item = wire::HubFrame;

    fn next(&mut self) -> Option<wire::HubFrame> {
        if self.items.is_empty() && self.orders.is_none() {
            return None;
        }
        let mut frame = wire::HubFrame::default();
        let mut bytes = 0;
        while bytes < FRAME_BYTES
            && let change @ Some(_) = self.next_change()
        {
            let change = wire::Change { change };
            bytes += change.encoded_len();
            frame.changes.push(change);
        }
        if self.items.is_empty() {
            // Taking all of it frees the list as well.
            (frame.commit, frame.orders) = (true, mem::take(self).orders);
        }
        Some(frame)
    }
}
