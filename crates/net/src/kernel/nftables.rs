//! Writes nftables requests. The numbers are those of the kernel's nfnetlink.h and nf_tables.h.

use std::net::SocketAddrV4;

use ortet_util::netlink::{ACK, APPEND, Attributes, CREATE, EXCLUSIVE, Request};

const NFTABLES: u16 = 10;
const CHAIN: &str = "guest";
/// The family of a table that sees both IPv4 and IPv6.
pub const INET: u8 = 1;
pub const IPV4: u8 = 2;
pub const DROP: u32 = 0;
pub const ACCEPT: u32 = 1;

/// A table with one chain, which sees every arriving packet and drops what no rule accepts.
pub struct Table {
    pub family: u8,
    pub name: &'static str,
    /// Whether the kernel deletes it when the socket that made it is closed.
    pub owned: bool,
}

impl Table {
    pub fn create(&self, rules: &[Rule]) -> Vec<Request> {
        const PREROUTING: u32 = 0;
        const MANGLE_PRIORITY: i32 = -150;
        const OWNER: u32 = 2;
        let hook =
            Attributes::default().number(1, PREROUTING).number(2, MANGLE_PRIORITY.cast_unsigned());
        let table = self.named().number(2, if self.owned { OWNER } else { 0 });
        let chain = self.named().text(3, CHAIN).nested(4, &hook).number(5, DROP).text(7, "filter");
        let rules = rules.iter().map(|rule| {
            self.request(6, CREATE | APPEND, &self.named().text(2, CHAIN).nested(4, &rule.0))
        });
        let start = [self.request(0, CREATE | EXCLUSIVE, &table), self.request(3, CREATE, &chain)];
        transaction(start.into_iter().chain(rules))
    }

    /// A request that fails unless the table exists.
    pub fn find(&self) -> Request {
        self.request(1, 0, &self.named())
    }

    pub fn delete(&self) -> Vec<Request> {
        transaction([self.request(2, 0, &self.named())])
    }

    fn named(&self) -> Attributes {
        Attributes::default().text(1, self.name)
    }

    fn request(&self, kind: u16, flags: u16, attributes: &Attributes) -> Request {
        Request::new(NFTABLES << 8 | kind, ACK | flags, &header(self.family, 0), attributes)
    }
}

fn transaction(requests: impl IntoIterator<Item = Request>) -> Vec<Request> {
    let [begin, end] =
        [16, 17].map(|kind| Request::new(kind, 0, &header(0, NFTABLES), &Attributes::default()));
    [begin].into_iter().chain(requests).chain([end]).collect()
}

pub fn header(family: u8, resource: u16) -> [u8; 4] {
    let [high, low] = resource.to_be_bytes();
    [family, 0, high, low]
}

/// A rule's expressions. Tests load register 1 and compare it.
#[derive(Default)]
pub struct Rule(Attributes);

impl Rule {
    fn with(self, name: &str, data: impl FnOnce(Attributes) -> Attributes) -> Self {
        Self(self.0.nested(
            1,
            &Attributes::default().text(1, name).nested(2, &data(Attributes::default())),
        ))
    }

    fn compare(self, equal: bool, with: &[u8]) -> Self {
        self.with("cmp", |data| {
            data.number(1, 1).number(2, u32::from(!equal)).nested(3, &value(with))
        })
    }

    pub fn interface(self, equal: bool, index: u32) -> Self {
        const INPUT_INTERFACE: u32 = 4;
        self.with("meta", |data| data.number(1, 1).number(2, INPUT_INTERFACE))
            .compare(equal, &index.to_ne_bytes())
    }

    pub fn protocol(self, equal: bool, protocol: u8) -> Self {
        const TRANSPORT_PROTOCOL: u32 = 16;
        self.with("meta", |data| data.number(1, 1).number(2, TRANSPORT_PROTOCOL))
            .compare(equal, &[protocol])
    }

    pub fn mark(self, mark: u32) -> Self {
        const MARK: u32 = 3;
        self.with("meta", |data| data.number(1, 1).number(2, MARK))
            .compare(true, &mark.to_ne_bytes())
    }

    pub fn syn(self) -> Self {
        const TRANSPORT_HEADER: u32 = 2;
        const FLAGS_OFFSET: u32 = 13;
        const SYN: u8 = 0x02;
        self.with("payload", |data| {
            data.number(1, 1).number(2, TRANSPORT_HEADER).number(3, FLAGS_OFFSET).number(4, 1)
        })
        .with("bitwise", |data| {
            data.number(1, 1)
                .number(2, 1)
                .number(3, 1)
                .nested(4, &value(&[SYN]))
                .nested(5, &value(&[0]))
        })
        .compare(true, &[SYN])
    }

    pub fn tproxy(self, to: SocketAddrV4) -> Self {
        self.with("immediate", |data| data.number(1, 1).nested(2, &value(&to.ip().octets())))
            .with("immediate", |data| data.number(1, 2).nested(2, &value(&to.port().to_be_bytes())))
            .with("tproxy", |data| data.number(1, IPV4.into()).number(2, 1).number(3, 2))
    }

    pub fn log(self, group: u16) -> Self {
        self.with("log", |data| data.bytes(1, &group.to_be_bytes()))
    }

    pub fn verdict(self, code: u32) -> Self {
        let verdict = Attributes::default().nested(2, &Attributes::default().number(1, code));
        self.with("immediate", |data| data.number(1, 0).nested(2, &verdict))
    }
}

fn value(bytes: &[u8]) -> Attributes {
    Attributes::default().bytes(1, bytes)
}
