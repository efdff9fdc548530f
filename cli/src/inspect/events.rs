use std::process::ExitCode;

use spokesync_hub::events_about;
use spokesync_proto::wire::ObjectQuestion;
use spokesync_runtime::KubeArgs;

use super::objects::Listing;
use crate::names::{Namespaces, Reference};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  spokesync events -n shop --cluster oslo\n  \
                        spokesync events -A --types Warning --clusters env=prod")]
pub struct Events {
    /// List only the Events about this object
    #[arg(long = "for", value_name = "TYPE/NAME")]
    about: Option<Reference>,
    /// List only the Events of these types
    #[arg(long, ignore_case = true, value_name = "TYPE", value_delimiter = ',')]
    types: Vec<EventType>,
    /// List only the Events whose labels match
    #[arg(long, short = 'l', default_value = "", hide_default_value = true)]
    selector: String,
    #[command(flatten)]
    listing: Listing,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
enum EventType {
    Normal,
    Warning,
}

impl Events {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let of_name = self.about.iter().map(|about| events_about(&about.name));
        let only_type = self.types.first().filter(|first| self.types.iter().all(|other| other == *first));
        let of_type = only_type.map(|wanted| format!("type={wanted:?}"));
        let question = ObjectQuestion {
            types: vec!["events".into()],
            label_selector: self.selector,
            field_selector: Vec::from_iter(of_name.chain(of_type)).join(","),
            about_type: self.about.map(|about| about.kind).unwrap_or_default(),
            ..ObjectQuestion::default()
        };
        self.listing.run(&args.connect().await?, namespaces, vec![question]).await
    }
}
