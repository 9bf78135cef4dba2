//! The states in which the first release can leave a node and the repository. It did not mark a
//! reservation, so each of its records that is not open reads as withdrawn.

use ortet_ownership::Ownership::{Local, Offered, Offering, Recorded};
use ortet_ownership::Stage::{self, Open, Withdrawn};
use ortet_ownership::{Offer, Ownership, RepositoryId};

use crate::node::Held::{self, Nothing, Paused, Running};
use crate::repository::{Pause, Repository, Stored, Version};

const OLDER: Pause = Pause::new(1);
/// The last pause that was acknowledged.
pub const LAST: Pause = Pause::new(2);

/// What the first node has, and what the repository has. The second node has nothing.
pub type State = (Held, Ownership<Version>, Option<Stored>);

const fn offer(pause: Pause) -> Offer<Version> {
    Offer { repository: Repository::FIRST, pause: pause.id, version: 1 }
}

const fn record(node: usize, stage: Stage, pause: Pause, version: Version) -> Option<Stored> {
    Some(Stored { node, stage, pause, version })
}

pub const STATES: [State; 20] = [
    // Each step of an offer.
    (Paused(LAST), Local, None),
    (Paused(LAST), Recorded, None),
    (Paused(LAST), Local, record(0, Withdrawn, LAST, 1)),
    (Paused(LAST), Recorded, record(0, Withdrawn, LAST, 1)),
    (Paused(LAST), Offering(offer(LAST)), record(0, Withdrawn, LAST, 1)),
    (Paused(LAST), Offering(offer(LAST)), record(0, Open, LAST, 2)),
    (Paused(LAST), Offered(offer(LAST)), record(0, Open, LAST, 1)),
    // A withdrawal that was cut short.
    (Paused(LAST), Offered(offer(LAST)), record(0, Withdrawn, LAST, 2)),
    (Running, Recorded, record(0, Withdrawn, LAST, 2)),
    (Running, Recorded, None),
    // A resume that went on without the repository, whose withdrawal arrived later.
    (Running, Offered(offer(LAST)), record(0, Withdrawn, LAST, 2)),
    (Paused(LAST), Offered(offer(OLDER)), record(0, Withdrawn, OLDER, 2)),
    (Paused(LAST), Offered(offer(OLDER)), None),
    // The other node won the record, and lost power before it stored the pause.
    (Paused(LAST), Offered(offer(LAST)), record(1, Open, LAST, 2)),
    (Paused(OLDER), Offered(offer(OLDER)), record(1, Open, LAST, 2)),
    (Nothing, Offered(offer(OLDER)), record(1, Open, LAST, 2)),
    // This node did, and the power cut may have brought back what it had of an older pause.
    (Nothing, Local, record(0, Open, LAST, 2)),
    (Paused(OLDER), Offered(offer(OLDER)), record(0, Open, LAST, 2)),
    (Nothing, Offered(offer(OLDER)), record(0, Open, LAST, 2)),
    // The repository was replaced.
    (Paused(LAST), Offered(Offer { repository: RepositoryId(0), ..offer(LAST) }), None),
];
