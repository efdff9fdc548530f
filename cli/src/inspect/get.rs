use std::process::ExitCode;

use anyhow::{Context, ensure};
use spokesync_proto::wire::ObjectQuestion;
use spokesync_runtime::KubeArgs;

use super::objects::Listing;
use crate::names::Namespaces;

#[derive(clap::Args)]
#[command(after_help = "A Secret's values are never shown.\n\n\
                        Examples:\n  spokesync get pods -n shop --cluster oslo\n  \
                        spokesync get deployment/web -n shop --clusters env=prod")]
pub struct Get {
    /// One or more types with commas between them, such as pods or deploy,svc, and then any names. Or TYPE/NAME for each object
    #[arg(required = true, value_name = "TYPE")]
    words: Vec<String>,
    /// List only the objects whose labels match, as in app=web
    #[arg(long, short = 'l', default_value = "", hide_default_value = true)]
    selector: String,
    /// List only the objects whose fields match, as in status.phase!=Running
    #[arg(long, default_value = "", hide_default_value = true, value_name = "SELECTOR")]
    field_selector: String,
    #[command(flatten)]
    listing: Listing,
}

/// Reads the two forms that kubectl takes. Objects of different types need a question each.
fn questions(words: &[String]) -> anyhow::Result<Vec<ObjectQuestion>> {
    const FORMS: &str = "write TYPE and then names, or TYPE/NAME for each object";
    let (first, names) = words.split_first().context(FORMS)?;
    if !first.contains('/') {
        let types = Vec::from_iter(first.split(',').map(String::from));
        ensure!(types.iter().chain(names).all(|word| !word.is_empty() && !word.contains('/')), FORMS);
        return Ok(vec![ObjectQuestion { types, names: names.into(), ..ObjectQuestion::default() }]);
    }
    let mut questions = Vec::<ObjectQuestion>::new();
    for word in words {
        let is_whole =
            |(kind, name): &(&str, &str)| !kind.is_empty() && !name.is_empty() && !name.contains('/');
        let (kind, name) = word.split_once('/').filter(is_whole).context(FORMS)?;
        match questions.iter_mut().find(|question| question.types == [kind]) {
            Some(question) => question.names.push(name.into()),
            None => questions.push(ObjectQuestion {
                types: vec![kind.into()],
                names: vec![name.into()],
                ..ObjectQuestion::default()
            }),
        }
    }
    Ok(questions)
}

impl Get {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let mut questions = questions(&self.words)?;
        ensure!(!self.listing.follow || questions.len() == 1, "only one type or object can be followed");
        for question in &mut questions {
            let selects = !self.selector.is_empty() || !self.field_selector.is_empty();
            ensure!(!selects || question.names.is_empty(), "give either names or a selector");
            question.label_selector = self.selector.clone();
            question.field_selector = self.field_selector.clone();
        }
        self.listing.run(&args.connect().await?, namespaces, questions).await
    }
}
