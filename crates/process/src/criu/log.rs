//! Reads from CRIU's log why it failed.

/// CRIU says this whenever root lacks `CAP_SYS_RESOURCE`, and goes on.
const HARMLESS: &str = "Can't setup RLIMIT_NOFILE for self";

/// Words that show that CRIU itself works, in a dump and in a restore.
const BEGINNINGS: [&str; 2] = [") Dumping processes ", "Restoring namespaces "];

const MAX_ERRORS: usize = 3;
const MAX_ERROR_CHARS: usize = 300;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    /// The host's pid of the process that was being dumped.
    pub(crate) pid: Option<u32>,
    /// Whether CRIU got as far as working on the container. If so, the cause of the failure is in
    /// the container. `reason` is never used for decisions, since it can contain any file name.
    pub(crate) began: bool,
    pub(crate) reason: String,
}

impl Failure {
    pub(super) fn read(log: &str) -> Option<Self> {
        let (mut pid, mut began, mut errors) = (None, false, Vec::new());
        for line in log.lines().filter(|line| !line.contains(HARMLESS)) {
            if let Some((_, error)) = line.split_once("Error (") {
                let text = error.split_once("): ").map_or(error, |(_, text)| text);
                errors.push(text.trim().chars().take(MAX_ERROR_CHARS).collect::<String>());
            } else if let (true, Some((_, rest))) =
                (errors.is_empty(), line.split_once("Dumping task (pid: "))
            {
                pid = rest.split([' ', ')']).next().and_then(|number| number.parse().ok());
            }
            began |= errors.is_empty() && BEGINNINGS.iter().any(|words| line.contains(words));
        }
        errors.truncate(MAX_ERRORS);
        errors.retain(|error| !error.ends_with("FAILED."));
        (!errors.is_empty()).then(|| Self { pid, began, reason: errors.join("; ") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "(00.001) Dumping processes (pid: 7 comm: init)
(00.002) Dumping task (pid: 7 comm: init)
(00.003) Dumping task (pid: 9 comm: odd)
(00.004) Error (criu/files-ext.c:94): Can't dump file 3 of that type [600]
(00.005) Dumping task (pid: 11 comm: late)
(00.006) Error (criu/cr-dump.c:2111): Dumping FAILED.";

    #[test]
    fn the_process_is_the_one_that_was_being_dumped_at_the_first_error() {
        let failure = Failure::read(LOG).unwrap();
        assert_eq!(
            (failure.pid, &*failure.reason),
            (Some(9), "Can't dump file 3 of that type [600]")
        );
        assert!(failure.began);
    }

    #[test]
    fn a_failure_before_the_container_is_reached_is_not_the_guests() {
        assert!(!Failure::read("Error (criu/kerndat.c:1): no vDSO").unwrap().began);
    }
}
