//! The meanings of the page's words.

pub const TERMS: [(&str, &str); 14] = [
    ("tenant", "A program in a slice of the card."),
    ("kernel, launch", "A piece of work on the card, and the call that starts one."),
    (
        "quota",
        "The memory that a tenant may hold. Its context, which the driver keeps for each process, counts too.",
    ),
    ("share", "A part of the card's time, in percent. \"mid at 25\" is the program mid with a share of 25."),
    (
        "due, got",
        "The share that a tenant should get, and the work that it did, in percent of the same work alone on the bare card.",
    ),
    ("points, within", "The gap between those two. 24 for a share of 25 is within 1."),
    ("bare card", "The same tenants without gpuslice."),
    (
        "time-slicing",
        "The driver's own way to share a card: each busy program gets the same time, with no limits.",
    ),
    (
        "paced",
        "gpuslice is timing the tenant's launches, and holds them back when its share is used up. A tenant that has booked the whole card is not paced.",
    ),
    ("p50, p99", "The time within which half, or 99 in 100, of a server's requests were answered."),
    ("high priority", "A tenant that goes first while it is within its share."),
    (
        "weighted, elastic",
        "Policies. The first divides the whole card in the ratio of the shares. The second also lends an idle tenant's time.",
    ),
    (
        "preemptive, average",
        "Policies too. The first divides the card evenly between the tenants. The second gives each a twentieth.",
    ),
    ("busy", "The scenario in which other programs want all of the host's processors."),
];

/// The shapes are not listed here, since their help text describes them.
pub const PROGRAMS: [(&str, &str); 4] = [
    ("burner, gpu_burn", "Fills the card with long computations, and on a real card checks their results"),
    ("serve", "Answers requests of the given length, with pauses of 10 to 30 ms"),
    ("processes", "Several of mid in one tenant"),
    ("train, decode", "ResNet-50 training and a language model's decoding, in PyTorch"),
];
