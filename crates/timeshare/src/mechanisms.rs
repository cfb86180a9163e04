//! The parts of the gate that can be switched off one by one, to measure what each buys.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mechanism {
    BlankMarks,
    ShelteredSamples,
    DoubtedSamples,
    Surcharges,
    Refunds,
    FinerMarks,
    LateMarks,
    Stopwatch,
    StallRelease,
    TurnsWhenSpent,
    Crowding,
    BusyOutsiders,
    SwitchFees,
    Turns,
    CuttingIn,
    OnCall,
    Gangs,
    Forgiveness,
    Savings,
}
