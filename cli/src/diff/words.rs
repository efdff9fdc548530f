//! The words for a forecast that the terminal and a comment share.

use spokesync_hub::preview::{Effect, Forecast};
use spokesync_runtime::count;

/// How many clusters would change, and how badly. `stress` marks the parts that are bad.
pub fn summary(forecast: &Forecast, stress: impl Fn(String) -> String) -> String {
    let clusters = |test: &dyn Fn(Effect) -> bool| -> usize {
        let groups = forecast.groups.iter().filter(|group| group.changes.iter().any(|it| test(it.effect)));
        groups.map(|group| group.clusters.len()).sum()
    };
    let changed = clusters(&|effect| ![Effect::Refuse, Effect::Conflict, Effect::Drift].contains(&effect));
    let unanswered = forecast.unanswered.values().map(Vec::len).sum();
    let mut summary = match (changed, clusters(&|effect| [Effect::Lose, Effect::Replace].contains(&effect))) {
        (0, _) if unanswered > 0 => "No cluster that answered would change.".into(),
        (0, _) => "No cluster would change.".into(),
        (changed, 0) => format!("{} would change, and lose nothing.", count(changed, "cluster")),
        (changed, losing) => {
            let losses = stress(format!("{losing} would lose objects"));
            format!("{} would change, and {losses}.", count(changed, "cluster"))
        }
    };
    let troubles = [
        (
            clusters(&|effect| effect == Effect::Overwrite),
            "would have fields overwritten that others have set",
        ),
        (clusters(&|effect| effect == Effect::Refuse), "would refuse objects"),
        (clusters(&|effect| effect == Effect::Conflict), "would have objects in conflict"),
        (unanswered, "did not answer"),
    ];
    for (number, trouble) in troubles.into_iter().filter(|(number, _)| *number > 0) {
        summary += &format!(" {}.", stress(format!("{} {trouble}", count(number, "cluster"))));
    }
    summary
}
