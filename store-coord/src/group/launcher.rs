//! Reads the rank and the world size from the variables that a launcher sets.

use store_core::Result;

use crate::errors::invalid;

/// Each launcher's variables for the rank and the world size. A launcher that runs inside another
/// comes first, since its processes inherit the other's variables.
const LAUNCHERS: [[&str; 2]; 5] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
    ["SLURM_PROCID", "SLURM_NTASKS"],
];

/// The values of the first launcher that sets all that is not `given`, or else of variables that are
/// set alone and agree.
pub(super) fn from_launcher(given: [Option<u32>; 2]) -> Result<[u32; 2]> {
    // Variables of earlier launchers that lack their partner, as after `export RANK=$SLURM_PROCID`.
    let mut unpaired = Vec::new();
    for names in LAUNCHERS {
        let read = |part: usize| given[part].map_or_else(|| variable(names[part]), |n| Ok(Some(n)));
        let place = [read(0)?, read(1)?];
        let [Some(rank), Some(world_size)] = place else {
            let set = (0..2).filter(|part| given[*part].is_none());
            unpaired.extend(set.filter_map(|part| Some((names, part, place[part]?))));
            continue;
        };
        let found = [rank, world_size];
        return match unpaired
            .iter()
            .find(|(_, part, value)| found[*part] != *value)
        {
            None => Ok(found),
            Some(&(lone, part, value)) => Err(invalid(format!(
                "{} is {value}, but {} is {}; set {} too, or unset {0}",
                lone[part],
                names[part],
                found[part],
                lone[1 - part]
            ))),
        };
    }
    let settle = |part: usize| {
        let mut set = unpaired.iter().filter(|lone| lone.1 == part);
        let Some(&(names, _, value)) = set.next() else {
            let names = unpaired.first().map_or(LAUNCHERS[0], |lone| lone.0);
            let what = ["rank", "world size"][part];
            return given[part].ok_or_else(|| {
                invalid(format!(
                    "no {what} is given, and {} is not set",
                    names[part]
                ))
            });
        };
        match set.find(|other| other.2 != value) {
            None => Ok(value),
            Some(&(others, _, other)) => Err(invalid(format!(
                "{} is {value}, but {} is {other}; unset one",
                names[part], others[part]
            ))),
        }
    };
    Ok([settle(0)?, settle(1)?])
}

fn variable(name: &str) -> Result<Option<u32>> {
    let value = std::env::var(name).ok().filter(|v| !v.trim().is_empty());
    let refuse = |value: &str| invalid(format!("{name} is {value:?}, not a whole number"));
    (value.map(|value| value.trim().parse().map_err(|_| refuse(&value)))).transpose()
}
