//! One release, which is upgraded and passes back and forth between the Deliveries `left` and `right`. The real
//! helm renders it, once for each set of inputs in all seeds together.

use futures::future::{Either, select};
use serde_json::{Value, json};
use spokesync_hub_core::{
    Input,
    effects::{RenderDone, RenderJob},
};
use spokesync_proto::wire::{HubFrame, Read, read::Subject, reading};
use spokesync_render::render::{Access, Reader};
use spokesync_tests::block_on;

use super::{
    CLUSTERS, World,
    deliveries::{component, deliver, object, reconcile},
    hub::RENDERER,
};

const SIDES: [&str; 2] = ["left", "right"];

#[derive(Default)]
pub struct Operator {
    version: u64,
    /// For each cluster, since the fleet last settled.
    changes: [usize; 2],
}

impl World {
    pub(super) fn begin_releases(&mut self) {
        self.hub.watches_overtake = true;
        let version = "{{ .Values.version }}";
        let hook = |name, event| object(name, version, json!({"helm.sh/hook": event}));
        let install =
            format!("{{{{ if .Release.IsInstall }}}}\n{}\n{{{{ end }}}}", hook("on-install", "pre-install"));
        let files = [
            ("Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}".into()),
            ("templates/1.yaml", object("released", version, json!({}))),
            ("templates/2.yaml", install),
            ("templates/3.yaml", hook("on-upgrade", "post-upgrade")),
            // Each owner has its own, so only the release shows that it goes on under another owner.
            ("templates/4.yaml", hook("on-delete-{{ .Values.side }}", "pre-delete")),
        ];
        self.hub.commit(1, files.map(|(path, text)| (path.to_owned(), text)));
        self.hub.write(
            "sources",
            "system/git",
            Some(json!({"spec": {"git": {"url": "https://git.example.org/fleet"}}})),
        );
        self.operator = Some(Operator::default());
        for (index, side) in SIDES.into_iter().enumerate() {
            self.put_on_side(index, side);
            self.clusters[index].has_deliveries = true;
        }
        self.set_version(1);
        self.calm_down();
        for cluster in &mut self.clusters {
            assert_eq!(std::mem::take(&mut cluster.applied), ["on-install", "released"]);
            for name in ["on-install", "released"] {
                cluster.allowances.entry(name.into()).or_default().is_wanted = true;
            }
        }
        self.operator().changes = [0; 2];
    }

    fn operator(&mut self) -> &mut Operator {
        self.operator.as_mut().unwrap()
    }

    fn put_on_side(&mut self, index: usize, side: &str) {
        self.hub.write(
            "workloadclusters",
            CLUSTERS[index],
            Some(json!({"metadata": {"labels": {"side": side}}})),
        );
    }

    fn set_version(&mut self, version: u64) {
        self.operator().version = version;
        self.operator().changes.iter_mut().for_each(|count| *count += 1);
        for side in SIDES {
            let mut chart =
                component("shop", json!([{"sourceRef": {"name": "git"}, "helm": {"chart": "."}}]));
            chart["values"] = json!({"version": version, "side": side});
            let spec = json!({"clusterSelectors": [{"matchLabels": {"side": side}}], "components": [chart]});
            deliver(&mut self.hub, &format!("system/{side}"), spec);
        }
    }

    pub(super) fn edit_release(&mut self) {
        let index = self.random.usize(..2);
        let version = self.random.u64(1..4);
        let side = self.random.choice(SIDES).unwrap();
        let has_that_side = self.hub.store.get("workloadclusters", CLUSTERS[index]).unwrap()["metadata"]["labels"]
            ["side"]
            == side;
        match self.random.u32(..4) {
            0 if version != self.operator().version => self.set_version(version),
            1 => reconcile(&mut self.hub, "deliveries", &format!("system/{side}"), &mut self.random),
            2 if !has_that_side => {
                self.put_on_side(index, side);
                // The new owner can be a version behind at first, as its watch lags.
                self.operator().changes[index] += 2;
            }
            _ => {}
        }
    }

    pub(super) fn settle_releases(&mut self) {
        self.calm_down();
        let Operator { version, changes, .. } = std::mem::take(self.operator());
        self.operator().version = version;
        for (cluster, changes) in self.clusters.iter_mut().zip(changes) {
            let version_of =
                |name: &str| cluster.objects.get(name).map(|object| object["data"]["version"].clone());
            let wanted = Some(json!(version.to_string()));
            assert_eq!(version_of("released"), wanted);
            assert!(
                version_of("on-upgrade") == wanted || version_of("on-upgrade").is_none() && version == 1,
                "its last upgrade ran no hook"
            );
            let hooks = Vec::from_iter(cluster.applied.drain(..).filter(|name| name != "released"));
            assert!(
                hooks.iter().all(|name| name == "on-upgrade") && hooks.len() <= changes,
                "{hooks:?} for {changes} changes"
            );
        }
        assert_eq!(self.unsettled_delivery(), None);
    }

    pub(super) fn uninstall(&mut self) {
        self.clusters.iter_mut().for_each(|cluster| cluster.allowances.clear());
        SIDES.iter().for_each(|side| self.hub.write("deliveries", &format!("system/{side}"), None));
        self.calm_down();
        for cluster in &self.clusters {
            assert!(
                matches!(&cluster.applied[..], [hook] if hook.starts_with("on-delete")),
                "{:?}",
                cluster.applied
            );
            assert_eq!(Vec::from_iter(cluster.objects.keys()), ["adopted", "foreign"]);
        }
    }

    /// As on a real stream, all that was sent before a read arrives before it.
    pub(super) fn render_for_a_cluster(
        &mut self,
        RenderJob { delivery, id, mut request, cluster }: RenderJob,
    ) -> Input {
        let index =
            CLUSTERS.iter().position(|name| Some(*name) == cluster.as_ref().map(|own| own.as_str())).unwrap();
        let (reader, mut inquiries) = Reader::new();
        if self.streams[index].is_some() {
            request.access = Access::Through(reader.clone());
        }
        let result = block_on(async {
            let mut render = std::pin::pin!(RENDERER.render(&request));
            loop {
                match select(&mut render, std::pin::pin!(inquiries.recv())).await {
                    Either::Left((result, _)) => break result,
                    Either::Right((inquiry, _)) => {
                        let (read, reply) = inquiry.unwrap();
                        while self.step(index, 2, false).or(self.step(index, 3, false)).is_some() {}
                        // Without an answer, it is as if the stream had ended.
                        if let Some(result) = self.read(index, *read) {
                            reply.send(result).unwrap();
                        }
                    }
                }
            }
        });
        Input::Rendered(RenderDone { delivery, id, result }.into())
    }

    fn read(&mut self, index: usize, read: Read) -> Option<reading::Result> {
        let cluster = &mut self.clusters[index];
        if let Some(Subject::Objects(query)) = &read.subject {
            let found = Value::from_iter(cluster.objects.get(&query.name).cloned());
            return Some(reading::Result::Objects(found.to_string().into()));
        }
        let agent = &mut cluster.process.as_mut()?.core;
        agent.receive(HubFrame { reads: vec![read], ..HubFrame::default() }, self.now.instant).unwrap();
        let mut frame = agent.take_report()?;
        let result = frame.readings.pop()?.result;
        self.streams[index].as_mut()?.up.push_back(frame);
        result
    }
}
