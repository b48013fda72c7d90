//! What a process does with its groups as a whole: joining them, asking for a reserve, waiting for
//! one, and changing their settings.

mod ask;
mod bid;
mod change;
mod join;
mod queue;
mod roots;
mod scene;
mod unnamed;

pub use ask::{Ask, ReserveError, wanted_reserves};
pub use bid::{Bid, Unread};
pub use change::{Cut, change};
pub use join::{Entrant, JoinError, become_member, enter, foresee, hand_over, program_name};
pub use queue::{Place, Queue, StepAside, Waiter};
pub use roots::{RootError, root_dir};
pub use scene::{Scene, SceneCard};
pub use unnamed::{is_unnamed, make_up_a_name, run_of_unnamed};
