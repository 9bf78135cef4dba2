//! The fuzzer's entry point.

use crate::relay::dns;
use crate::relay::greeting::{self, ParseResult};
use crate::relay::packet::{Held, Unreachable};
use crate::rules::Greeting;

/// Reads `bytes` as each thing that a guest can send the relay, and says whether any fitted.
#[doc(hidden)]
pub fn fuzz_packets(bytes: &[u8]) -> bool {
    let answered = Held::parse(bytes).map(|held| match held {
        Held::Syn(syn) => drop(syn.reset()),
        Held::Ping(ping) => {
            drop(ping.key().reply(ping.body));
            drop(ping.key().refusal(ping.body, Unreachable::Port));
        }
    });
    let name = dns::parse_query(bytes).and_then(|(question, _)| dns::plain_name(&question.qname));
    let greeted = matches!(greeting::read(bytes), ParseResult::Done(Greeting::Web(Some(_))));
    answered.is_some() || name.is_some() || greeted
}
