//! How long work, commands, starts and forks take.

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use ortet_api::client::Exec;
use tokio::time::sleep;

use super::Bench;
use super::host::{Host, timed};
use super::runc::{at_once, delete};
use crate::node::{FIRST_COMMAND, Node, TEMPLATE};
use crate::report::Bound::AtMost;
use crate::report::Report;
use crate::starts::{SETTLE, until_pool_is_full};

pub(crate) const WORK: [&str; 3] = ["/bin/bash", "-c", include_str!("agent-work.sh")];

/// Holds 50 MiB that cannot be compressed or left out, and has written a file of 1 MiB.
const PYTHON: &str = "import os, time
held = os.urandom(50 << 20)
with open('/var/tmp/written', 'wb') as file: file.write(held[:1 << 20])
with open('/var/tmp/pid', 'w') as file: print(os.getpid(), file=file)
while True: time.sleep(3600)";
const UNTIL_READY: &str = "for _ in $(seq 600); do [ -s /var/tmp/pid ] && exit; sleep 0.05; done; echo no Python >&2; exit 1";
/// Fails unless that process is there with its memory, and its file too.
const IS_WHOLE: &str = r#"kib=$(sed -n 's/^VmRSS:\(.*\)kB/\1/p' "/proc/$(cat /var/tmp/pid)/status")
[ $kib -ge 51200 ] && [ $(wc -c </var/tmp/written) = 1048576 ] || { echo a child is not whole >&2; exit 1; }"#;

/// Adds a sample, unless it is from the round that only warms up.
fn add(report: &mut Report, round: u32, name: &str, milliseconds: f64) {
    if round > 0 {
        report.add(name, "ms", milliseconds);
    }
}

/// Each step that the work script has timed, with its milliseconds.
fn steps(printed: &str) -> Result<Vec<(&str, f64)>> {
    let step = |line| -> Option<_> {
        let (name, milliseconds) = str::split_once(line, ' ')?;
        Some((name, milliseconds.parse().ok()?))
    };
    let steps: Option<_> = printed.lines().map(step).collect();
    steps.with_context(|| format!("the work printed {printed:?}"))
}

impl Bench {
    pub(super) async fn work(&mut self, node: &Node) -> Result<()> {
        let rounds = self.scaled(9, 1);
        let Self { runc, report, .. } = self;
        let (host, sandbox) = (Host::new(&runc.root)?, node.started(TEMPLATE).await?);
        let container = runc.container(&["sleep", "infinity"])?;
        container.start()?;
        for round in 0..=rounds {
            for (side, printed) in [
                ("ortet", node.run(&sandbox, None, &Exec::new(WORK[0], &WORK[1..])).await?),
                ("host", host.run(&WORK)?.0),
                ("runc", container.exec(&WORK)?),
            ] {
                let steps = steps(&printed)?;
                let total = steps.iter().map(|(_, milliseconds)| milliseconds).sum();
                let name = if round == 0 { "work, the first time" } else { "work" };
                report.add(&format!("{name} ({side})"), "ms", total);
                for (step, milliseconds) in steps {
                    add(report, round, &format!("work: {step} ({side})"), milliseconds);
                }
            }
        }
        report.compare("work (ortet)", "work (host)", AtMost(1.15));
        Ok(())
    }

    pub(super) async fn command(&mut self, node: &Node) -> Result<()> {
        let rounds = self.scaled(200, 3);
        let Self { runc, report, .. } = self;
        let (host, sandbox) = (Host::new(&runc.root)?, node.started(TEMPLATE).await?);
        for round in 0..=rounds {
            let ((), ours) = crate::timed(node.first_command(&sandbox)).await?;
            add(report, round, "command (ortet)", ours);
            add(report, round, "command (host)", host.run(&FIRST_COMMAND)?.1);
        }
        // Apart from the others, whose caches it would cool.
        let container = runc.container(&["sleep", "infinity"])?;
        container.start()?;
        for round in 0..=rounds.min(20) {
            add(report, round, "command (runc)", timed(|| container.exec(&FIRST_COMMAND))?.1);
        }
        report.compare("command (ortet)", "command (host)", AtMost(1.5));
        Ok(())
    }

    pub(super) async fn starts(&mut self, node: &Node) -> Result<()> {
        let rounds = self.scaled(20, 1);
        let Self { runc, report, .. } = self;
        let (ours, theirs) = ("create, in demand (ortet)", "run (runc)");
        for round in 0..=rounds {
            // Three creates put the template in demand, however long ago the last turn was.
            for _ in 0..3 {
                node.kill(&node.create(TEMPLATE, None).await?).await?;
            }
            until_pool_is_full(node).await?;
            sleep(SETTLE).await;
            let (sandbox, took) = crate::timed(node.started(TEMPLATE)).await?;
            add(report, round, ours, took);
            node.kill(&sandbox).await?;
            until_pool_is_full(node).await?;

            let container = runc.container(&FIRST_COMMAND)?;
            sleep(SETTLE).await;
            add(report, round, theirs, timed(|| container.run())?.1);
        }
        report.compare(ours, theirs, AtMost(0.5));
        Ok(())
    }

    pub(super) async fn bursts(&mut self, node: &Node) -> Result<()> {
        let (rounds, count) = self.scaled((5, 100_u32), (1, 4));
        let Self { runc, report, .. } = self;
        let (ours, theirs) = (format!("create {count} (ortet)"), format!("run {count} (runc)"));
        // The kernel takes namespaces and cgroups down in the background.
        let settle = SETTLE * count.div_ceil(5);
        for round in 0..=rounds {
            sleep(settle).await;
            let creates = try_join_all((0..count).map(|_| node.started(TEMPLATE)));
            add(report, round, &ours, crate::timed(creates).await?.1);
            node.clear().await?;

            let containers = at_once(0..count, |_| runc.container(&FIRST_COMMAND))?;
            sleep(settle).await;
            add(report, round, &theirs, timed(|| at_once(&containers, |it| it.run()))?.1);
            delete(containers)?;
        }
        report.compare(&ours, &theirs, AtMost(0.8));
        Ok(())
    }

    pub(super) async fn forks(&mut self, node: &Node) -> Result<()> {
        let cases = self.scaled([(1, 15), (16, 5)], [(1, 1), (2, 1)]);
        let Self { runc, report, .. } = self;
        let python = ["python3", "-c", PYTHON];
        let background = r#"setsid "$@" </dev/null >/dev/null 2>&1 &"#;
        let background = Exec::new("/bin/sh", &[&["-c", background, "sh"], &python[..]].concat());
        for (count, rounds) in cases {
            let [ours, theirs] = ["ortet", "runc"].map(|side| format!("fork {count} ({side})"));
            for round in 0..=rounds {
                let parent = node.started(TEMPLATE).await?;
                node.run(&parent, Some("0"), &background).await?;
                node.sh(&parent, UNTIL_READY).await?;
                sleep(5 * SETTLE).await;
                let (children, took) = crate::timed(node.forked(&parent, count)).await?;
                add(report, round, &ours, took);
                try_join_all(children.iter().chain([&parent]).map(|it| node.sh(it, IS_WHOLE)))
                    .await?;
                node.clear().await?;

                let parent = runc.container_to_fork(&python)?;
                parent.start()?;
                parent.exec(&["/bin/sh", "-c", UNTIL_READY])?;
                sleep(5 * SETTLE).await;
                let (mut all, took) = timed(|| parent.fork(count))?;
                add(report, round, &theirs, took);
                all.push(parent);
                at_once(&all, |it| it.exec(&["/bin/sh", "-c", IS_WHOLE]))?;
                delete(all)?;
            }
            report.compare(&ours, &theirs, AtMost(1.0));
        }
        Ok(())
    }
}
