//! Splits an outgoing batch of changes into frames. Each frame is made only when the connection has room for it, so a
//! large unit that goes to a whole fleet at once costs only a few words of memory per object and cluster.

use std::{collections::VecDeque, mem};

use prost::Message;

use crate::{
    Clause,
    wire::{self, change::Change},
};

/// Nothing more is added to a frame once it holds this many bytes, and larger objects are sent in parts of this size.
/// It is small because each connection keeps a buffer of the size of its largest frame.
pub const FRAME_BYTES: usize = 8 * 1024;

#[derive(Debug, Default)]
pub struct Frames {
    items: VecDeque<Item>,
    json_bytes: usize,
    /// How much of the first item's JSON has gone out in parts.
    sent_bytes: usize,
    /// The orders to send in the last frame, together with the commit.
    pub(crate) orders: Option<wire::Orders>,
}

#[derive(Debug)]
enum Item {
    Put(Clause),
    Other(Box<Change>),
}

impl Frames {
    /// The total size of the objects in the batch. It drops to zero when the last frame has been taken.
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
            // Taking the whole of `self` also frees the memory of `items`.
            frame.orders = mem::take(self).orders;
            frame.commit = true;
        }
        Some(frame)
    }
}
