//! The built-in transforms. They remove what the hub's API server and controllers added to an object, and keep what its
//! author wrote.

use serde_json::Value;
use spokesync_api::names::{annotation, label};
use spokesync_proto::GroupKind;
use spokesync_runtime::special::leave_to_controllers;

const SERVER_METADATA: [&str; 11] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];
const LABELS: &str = "/metadata/labels";
const ANNOTATIONS: &str = "/metadata/annotations";
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";

pub fn strip(kind: &GroupKind, object: &mut Value) {
    // The rules for single kinds come first, because they read fields that the general rules remove.
    match kind.parts() {
        ("", "Service") => strip_service(object),
        ("", "PersistentVolumeClaim") => strip_binding(object, "volumeName"),
        ("", "PersistentVolume") => strip_binding(object, "claimRef"),
        ("batch", "Job") => strip_job(object),
        // Each cluster counts its own rollouts, and would change these back for ever.
        ("apps", "Deployment") => remove(object, ANNOTATIONS, &["deployment.kubernetes.io/revision"]),
        ("apps", "DaemonSet") => remove(object, ANNOTATIONS, &["deprecated.daemonset.template.generation"]),
        _ => {}
    }
    leave_to_controllers(kind.parts(), object);
    remove(object, "", &["status"]);
    remove(object, "/metadata", &SERVER_METADATA);
    remove(object, ANNOTATIONS, &[annotation::LAST_APPLIED]);
    remove(object, ANNOTATIONS, &annotation::STAMPS);
    remove(object, LABELS, &label::STATUS_MARKS);
    remove(object, LABELS, &[label::MANAGED, label::TENANT_SINCE]);
    // Empty maps are removed. Otherwise the first label that marks a returned status would leave an empty `labels`
    // behind, and so change the digest.
    for map in ["labels", "annotations"] {
        if object["metadata"][map].as_object().is_some_and(serde_json::Map::is_empty) {
            remove(object, "/metadata", &[map]);
        }
    }
}

fn remove(object: &mut Value, parent: &str, members: &[&str]) {
    if let Some(parent) = object.pointer_mut(parent).and_then(Value::as_object_mut) {
        parent.retain(|name, _| !members.contains(&name.as_str()));
    }
}

/// Removes the addresses and ports that the hub's API server allocated to a Service. They are recognized by having no
/// owner in `managedFields`.
fn strip_service(service: &mut Value) {
    let managers = service["metadata"]["managedFields"].as_array().into_iter().flatten();
    let owned_specs: Vec<Value> = managers.map(|entry| entry["fieldsV1"]["f:spec"].clone()).collect();
    let is_authored = |field: &str| owned_specs.iter().any(|spec| spec.get(format!("f:{field}")).is_some());
    let headless = service["spec"]["clusterIP"] == "None";
    let keeps_node_ports = service["metadata"]["annotations"][annotation::PRESERVE] == "nodeport";

    let fields = [
        ("clusterIP", headless),
        ("clusterIPs", headless),
        ("ipFamilies", false),
        ("ipFamilyPolicy", false),
        ("healthCheckNodePort", keeps_node_ports),
    ];
    for (field, stays) in fields {
        if !stays && !is_authored(field) {
            remove(service, "/spec", &[field]);
        }
    }
    for port in service.pointer_mut("/spec/ports").and_then(Value::as_array_mut).into_iter().flatten() {
        let item = format!(r#"k:{{"port":{},"protocol":{}}}"#, port["port"], port["protocol"]);
        if !keeps_node_ports
            && !owned_specs.iter().any(|spec| spec["f:ports"][&item].get("f:nodePort").is_some())
        {
            remove(port, "", &["nodePort"]);
        }
    }
}

/// Removes the binding between a claim and a volume, unless the author chose the pair, so that each cluster makes its
/// own binding.
fn strip_binding(object: &mut Value, reference: &str) {
    const BOOKKEEPING: [&str; 5] = [
        BOUND_BY_CONTROLLER,
        "pv.kubernetes.io/bind-completed",
        "volume.beta.kubernetes.io/storage-provisioner",
        "volume.kubernetes.io/selected-node",
        "volume.kubernetes.io/storage-provisioner",
    ];
    if object["metadata"]["annotations"].get(BOUND_BY_CONTROLLER).is_some() {
        remove(object, "/spec", &[reference]);
    }
    // The controller completes even an authored reference, with values that only the hub has.
    remove(object, "/spec/claimRef", &["uid", "resourceVersion"]);
    remove(object, ANNOTATIONS, &BOOKKEEPING);
}

fn strip_job(job: &mut Value) {
    const UID_LABELS: [&str; 2] = ["controller-uid", "batch.kubernetes.io/controller-uid"];
    remove(job, "/spec", &["suspend"]);
    remove(job, ANNOTATIONS, &["batch.kubernetes.io/job-tracking"]);
    remove(job, LABELS, &UID_LABELS);
    if job["spec"]["manualSelector"] != true {
        remove(job, "/spec", &["selector"]);
        remove(job, "/spec/template/metadata/labels", &UID_LABELS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::yaml;

    #[track_caller]
    fn check(group: &str, kind: &str, on_hub: &str, delivered: &str) {
        let mut object = yaml(on_hub);
        strip(&GroupKind::new(group, kind), &mut object);
        assert_eq!(object, yaml::<Value>(delivered));
    }

    #[test]
    fn every_object_loses_what_belongs_to_the_hubs_copy() {
        check(
            "example.com",
            "Widget",
            "metadata:
               {name: w, namespace: shop, uid: u, resourceVersion: '1', generation: 2, generateName: w-, selfLink: /w,
                creationTimestamp: t, deletionTimestamp: t, deletionGracePeriodSeconds: 0, finalizers: [f],
                ownerReferences: [{}], managedFields: [{}],
                labels: {app: w, spokesync.io/managed: 'true', kubestellar.io/executing-count: '1',
                         managed-by.kubestellar.io/singletonstatus: 'true', managed-by.kubestellar.io/multiwecstatus: 'true'},
                annotations: {kubectl.kubernetes.io/last-applied-configuration: x, spokesync.io/digest: d,
                              spokesync.io/hub-id: h, spokesync.io/created-as: k}}\nspec: {status: kept}\nstatus: {up: 1}",
            "{metadata: {name: w, namespace: shop, labels: {app: w}}, spec: {status: kept}}",
        );
    }

    #[test]
    fn each_cluster_counts_its_own_rollouts() {
        check(
            "apps",
            "Deployment",
            "metadata: {annotations: {deployment.kubernetes.io/revision: '2'}}",
            "metadata: {}",
        );
        check(
            "apps",
            "DaemonSet",
            "metadata: {annotations: {deprecated.daemonset.template.generation: '2'}}",
            "metadata: {}",
        );
    }

    #[test]
    fn a_service_keeps_what_its_author_chose() {
        let spec = "{clusterIP: 10.0.0.1, clusterIPs: [10.0.0.1], ipFamilies: [IPv4], ipFamilyPolicy: SingleStack,
                     healthCheckNodePort: 3, sessionAffinity: ClientIP, externalTrafficPolicy: Local,
                     ports: [{port: 53, protocol: TCP, nodePort: 1}, {port: 53, protocol: UDP, nodePort: 2}]}";
        let authored =
            r#"{f:spec: {f:clusterIP: {}, f:ports: {'k:{"port":53,"protocol":"UDP"}': {f:nodePort: {}}}}}"#;
        check(
            "",
            "Service",
            &format!("{{metadata: {{managedFields: [{{}}, {{fieldsV1: {authored}}}]}}, spec: {spec}}}"),
            "{metadata: {}, spec: {clusterIP: 10.0.0.1, sessionAffinity: ClientIP, externalTrafficPolicy: Local,
              ports: [{port: 53, protocol: TCP}, {port: 53, protocol: UDP, nodePort: 2}]}}",
        );
    }

    #[test]
    fn a_service_stays_headless_and_can_keep_its_node_ports() {
        let service = "{metadata: {annotations: {control.kubestellar.io/preserve: nodeport}},
                        spec: {clusterIP: None, clusterIPs: [None], ports: [{port: 80, protocol: TCP, nodePort: 1}]}}";
        check("", "Service", service, service);
    }

    #[test]
    fn claims_and_volumes_lose_only_the_binding_that_the_hub_made() {
        let bound = "annotations: {pv.kubernetes.io/bound-by-controller: 'yes', pv.kubernetes.io/bind-completed: 'yes'}";
        let unbound = "{metadata: {}, spec: {}}";
        check(
            "",
            "PersistentVolumeClaim",
            &format!("{{metadata: {{{bound}}}, spec: {{volumeName: v}}}}"),
            unbound,
        );
        check(
            "",
            "PersistentVolume",
            &format!("{{metadata: {{{bound}}}, spec: {{claimRef: {{name: c}}}}}}"),
            unbound,
        );

        let authored = "{metadata: {}, spec: {volumeName: v}}";
        check("", "PersistentVolumeClaim", authored, authored);
        check("", "PersistentVolume", "spec: {claimRef: {name: c, uid: u}}", "spec: {claimRef: {name: c}}");
    }

    #[test]
    fn a_job_gets_its_selector_from_each_cluster_unless_it_is_manual() {
        let labels = "{labels: {app: j, controller-uid: u, batch.kubernetes.io/controller-uid: u}}";
        let job = |manual| {
            format!(
                "{{metadata: {labels}, spec: {{manualSelector: {manual}, suspend: true, selector: {{}}, template: {{metadata: {labels}}}}}}}"
            )
        };
        check(
            "batch",
            "Job",
            &job(false),
            "{metadata: {labels: {app: j}}, spec: {manualSelector: false, template: {metadata: {labels: {app: j}}}}}",
        );
        check(
            "batch",
            "Job",
            &job(true),
            &format!(
                "{{metadata: {{labels: {{app: j}}}}, spec: {{manualSelector: true, selector: {{}}, template: {{metadata: {labels}}}}}}}"
            ),
        );
    }
}
