//! The options with which commands choose nodes.

use tensorwire::Selector;

#[derive(clap::Args)]
pub struct Placement {
    /// Only nodes whose labels match, as in 'gpu in (A100,H100),!spot'; may be repeated
    #[arg(long, value_name = "SELECTOR")]
    require: Vec<Selector>,
    /// Among the nodes with room, first those that match; may be repeated
    #[arg(long, value_name = "SELECTOR")]
    prefer: Vec<Selector>,
}

impl Placement {
    pub fn require(&self) -> Selector {
        self.require.iter().cloned().collect()
    }

    pub fn prefer(&self) -> Selector {
        self.prefer.iter().cloned().collect()
    }
}
