//! Measures two nodes side by side, and compares them.

use std::time::Instant;

use crate::harness::{Image, Node, TEMPLATE, in_containers};

/// How much more a node under strain may take than one that is not.
const TARGET: f64 = 1.2;

/// The size of a run.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Full,
    /// Too small to say anything about a target.
    Small,
}

impl Scale {
    pub fn pick<T>(self, full: T, small: T) -> T {
        if self == Self::Full { full } else { small }
    }

    pub fn judge(self, targets_hold: bool) {
        assert!(targets_hold || self == Self::Small, "a target is missed");
    }
}

/// Samples of several figures, each from the usual case and from the strained one.
#[derive(Default)]
pub struct Comparison(Vec<(String, [Vec<f64>; 2])>);

/// The two sides in the order for this round, so that neither always goes first.
pub fn sides(round: usize) -> [usize; 2] {
    [round % 2, 1 - round % 2]
}

/// A node that has the template [`TEMPLATE`].
pub async fn node_with_template(config: &str) -> Node {
    assert!(in_containers(), "run this part with ORTET_TEST_RUNTIME=process");
    let node = Node::empty(config).await;
    node.pull(&Image::busybox(), TEMPLATE).await;
    node
}

fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

impl Comparison {
    pub fn add(&mut self, figure: &str, side: usize, sample: f64) {
        let index = self.0.iter().position(|(name, _)| name == figure).unwrap_or_else(|| {
            self.0.push((figure.into(), Default::default()));
            self.0.len() - 1
        });
        self.0[index].1[side].push(sample);
    }

    pub async fn time<T>(&mut self, what: &str, side: usize, work: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let outcome = work.await;
        self.add(&format!("{what}, ms"), side, began.elapsed().as_secs_f64() * 1000.0);
        outcome
    }

    /// Times a create, a command and a kill on one side.
    pub async fn time_local_work(&mut self, side: usize, node: &Node) {
        let guest = self.time("a create", side, node.sandbox()).await;
        self.time("a command", side, guest.sh("true")).await;
        self.time("a kill", side, guest.kill()).await;
    }

    /// The largest sample of any figure on one side.
    pub fn largest(&self, side: usize) -> f64 {
        self.0.iter().flat_map(|(_, samples)| &samples[side]).copied().fold(0.0, f64::max)
    }

    /// Prints each figure's two medians, and gives whether all ratios meet the target.
    #[must_use]
    pub fn report(&self, [usual, strained]: [&str; 2]) -> bool {
        let mut all_hold = true;
        for (figure, samples) in &self.0 {
            let [first, second] = samples.each_ref().map(|samples| median(samples));
            let ratio = if second == first { 1.0 } else { second / first };
            println!(
                "{figure}: {first:.1} {usual}, {second:.1} {strained}: {ratio:.2} times \
                 (target: {TARGET}; medians of {})",
                samples[0].len()
            );
            all_hold &= ratio <= TARGET;
        }
        all_hold
    }
}
