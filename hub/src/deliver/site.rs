//! One Delivery on one cluster: what the hub says of each of its units there, and how they stand.

use std::sync::Arc;

use spokesync_proto::{Digest, Directive, Picture, Reserved, UnitId};
use spokesync_render::render::Question;

use crate::{
    fleet::{Link, Member},
    status::outlook::Outlook,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    pub presence: Presence,
    pub lines: Vec<Line>,
    pub directives: Picture,
    /// The content that may have been sent for each unit which the cluster has yet to say that it has.
    pub unconfirmed: Picture,
    /// What depends on the Delivery may start there.
    pub is_ready: bool,
    pub is_connected: bool,
    pub is_suspended: bool,
    /// The Delivery's finalizer must wait for this cluster.
    pub holds_finalizer: bool,
    /// Some component is being fetched or rendered, and may then want what another owner has dropped.
    pub is_being_rendered: bool,
    /// The cluster still has some object that the Delivery no longer wants there.
    pub is_removing: bool,
    /// The units of removed components, which go when the rollout comes to the cluster.
    pub retiring: Vec<UnitId>,
    /// Some unit is withdrawn when the rollout is complete.
    pub awaits_completion: bool,
    /// In Unix seconds: when a generated certificate next falls due or expires.
    pub next_expiry: Option<i64>,
    pub target: Target,
    pub lacks_a_dependency: bool,
    /// Its target can change by what the cluster does: some component is at a Package on the way to the one that it names, or has a `get`.
    pub is_en_route: bool,
}

/// All that an owner wants on one cluster, as a rollout sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Known(Digest),
    /// It is being fetched or rendered.
    Pending,
    /// It cannot be rendered until the cluster has spoken.
    AwaitsFacts,
    Failed,
}

impl Target {
    pub fn digest(self) -> Option<Digest> {
        if let Self::Known(digest) = self { Some(digest) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Selected,
    /// It is not selected, and keeps what it has.
    Retained,
    Leaving,
}

/// One unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub id: UnitId,
    pub outlook: Outlook,
    pub origin: Origin,
    /// Of its render.
    pub digest: Option<Digest>,
    pub objects: usize,
    /// The last that the cluster has confirmed to this process.
    pub running_revision: Option<String>,
    /// Stands for the inputs of its render, and for that render.
    pub slot: Option<(Digest, Digest)>,
    pub timing: Timing,
    /// Of its last render that ended well.
    pub questions: Vec<Arc<Question>>,
}

/// Whether what a chart's render has read from its cluster can still be relied on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timing {
    Timely,
    /// It waits for a dependency or for its turn in a rollout, and is made again after that.
    Early,
    /// That is done only once for the same inputs, as a chart that came out differently each time would never arrive.
    Repeated,
}

/// What a cluster's report says of where a unit comes from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub source: String,
    pub path: String,
    pub revision: String,
    pub digest: String,
}

impl Site {
    /// It says nothing, and so withdraws all.
    pub fn new(presence: Presence, member: &Member) -> Self {
        Self {
            presence,
            lines: Vec::new(),
            directives: Picture::new(),
            unconfirmed: Picture::new(),
            is_ready: false,
            is_connected: member.link == Link::Connected,
            is_suspended: false,
            holds_finalizer: false,
            is_being_rendered: false,
            is_removing: false,
            retiring: Vec::new(),
            awaits_completion: false,
            next_expiry: None,
            target: Target::Failed,
            is_en_route: false,
            lacks_a_dependency: false,
        }
    }

    /// It keeps what the cluster has of the Delivery, and shows in no status.
    pub fn unspoken(delivery: &str, member: &Member) -> Option<Self> {
        let directives = Picture::from_iter(member.holdings_of(delivery).map(|(id, _)| (id.clone(), hold())));
        (!directives.is_empty()).then(|| Self { directives, ..Self::new(Presence::Leaving, member) })
    }

    pub fn questions(&self) -> impl Iterator<Item = &Arc<Question>> {
        self.lines.iter().flat_map(|line| &line.questions)
    }

    pub fn slots(&self) -> impl Iterator<Item = Digest> {
        self.lines.iter().filter_map(|line| Some(line.slot?.1))
    }
}

pub fn hold() -> Directive {
    Directive::hold(Reserved::default())
}

impl Line {
    pub fn new(id: UnitId, outlook: Outlook) -> Self {
        Self {
            id,
            outlook,
            origin: Origin::default(),
            digest: None,
            objects: 0,
            running_revision: None,
            slot: None,
            timing: Timing::Timely,
            questions: Vec::new(),
        }
    }
}
