//! The reasons that conditions, reports and Events give for a state, each with its meaning and its remedy.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// What the reference page says about one reason. The texts are Markdown for a table cell, so they contain no `|`.
#[derive(Clone, Copy, Debug)]
pub struct ReasonHelp {
    /// The heading under which the reason is listed.
    pub group: &'static str,
    /// The reason as it appears in status.
    pub word: &'static str,
    /// When the reason appears.
    pub meaning: &'static str,
    /// What a user does about it. It is empty for good news, and for a state that soon ends by itself.
    pub remedy: &'static str,
}

/// Defines `Reason` and `REASONS` from groups of entries of the form `Word: "meaning" => "remedy"`.
/// The order of the entries is the `Ord` of `Reason`.
macro_rules! reasons {
    ($($group:literal { $($word:ident: $meaning:literal => $remedy:literal),* $(,)? })*) => {
        /// The `reason` of a condition, a unit or an object. It is stored and sent as the variant's name.
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Reason {
            /// There is nothing to explain. It is stored as the empty string.
            #[default]
            None,
            $($(
                #[doc = $meaning]
                $word,
            )*)*
            /// A reason from another program, or from a later version of spokesync. It is passed on unchanged.
            Other(Box<str>),
        }

        /// The meaning and the remedy of every named reason, in the order of the variants.
        pub const REASONS: &[ReasonHelp] = &[
            $($(ReasonHelp { group: $group, word: stringify!($word), meaning: $meaning, remedy: $remedy },)*)*
        ];

        impl Reason {
            pub const fn as_str(&self) -> &str {
                match self {
                    Self::None => "",
                    $($(Self::$word => stringify!($word),)*)*
                    Self::Other(word) => word,
                }
            }
        }

        impl From<&str> for Reason {
            fn from(word: &str) -> Self {
                match word {
                    "" => Self::None,
                    $($(stringify!($word) => Self::$word,)*)*
                    _ => Self::Other(word.into()),
                }
            }
        }
    };
}

reasons! {
    "An object on a cluster" {
        ApplyFailed: "The agent could not write the object: the cluster's API server refused it or did not answer, or an admission webhook dropped spokesync's annotations from it." => "Read the server's error in the message, and correct the object, the webhook, or the rights of the agent or the tenant's ServiceAccount. For a change to an immutable field, set the component's `force` or the annotation `spokesync.io/replace: enabled`. The agent retries by itself.",
        Conflict: "Another Delivery, component or Binding wants the object with different content, and wins. Or the object already exists on the cluster, and `spokesync.io/adopt: disabled` forbids adopting it." => "Deliver the object from only one owner, give both the same content, or raise the Delivery's `priority`. If adoption is forbidden, delete the object on the cluster or remove the annotation.",
        Contested: "Something on the cluster keeps changing or deleting the object. After ten repairs in quick succession the agent repairs it more slowly, down to once every 32 seconds." => "Stop the other writer, which the message names if it is known. Or leave the field to the cluster, with the annotation `spokesync.io/ignore-drift` or the Delivery's `drift.ignore`.",
        Drifted: "The object was changed or deleted on the cluster, and is not repaired because its Delivery has `drift.mode: Report`." => "Undo the change on the cluster, set `drift.mode: Correct` to have it repaired, or list the field in `drift.ignore`.",
        HeldBy: "Another owner also delivers the object, and keeps it from changing: either a Binding that sends different content, or an owner whose rollout has not reached this cluster." => "Look at the owner that the message names. If it is a frozen Binding, correct what its `status.errors` lists. If it has a rollout, let that go on, and give owners that share an object the same `rollout.steps`.",
        HookBlocked: "A hook cannot run, because the cluster already has a Job, Pod or Workflow of its name that spokesync may not delete." => "Delete that object on the cluster. The hook then runs.",
        HookFailed: "A Helm or Argo CD hook has failed, so the component does not go on." => "Find the cause on the cluster, for example with `kubectl logs job/NAME`. The hook runs again when the component changes, or after `spokesync reconcile delivery/NAME`.",
        HookRunning: "A Helm or Argo CD hook is being started or is still running, and the component waits for it to succeed." => "If it lasts, look at the hook's Job or Pod on the cluster.",
        KindNotServed: "The cluster does not serve the object's kind in the API version that is delivered." => "Install or deliver the kind's CRD, or use a version that the cluster serves. If another component or Delivery installs the CRD, name that one in `dependsOn`.",
        NotCurrent: "The object is applied but not healthy yet, by the rules for its kind or by a `readiness` rule. An example is a Deployment whose pods are still starting." => "If it lasts, read the cause in the message, and look at the object on the cluster with `kubectl describe`.",
        OwnedByOCM: "The work agent of Open Cluster Management still runs on the cluster, and keeps making itself the object's owner." => "On that cluster, scale the klusterlet operator and then OCM's work agent to zero.",
        RemovalWaits: "An object that is no longer wanted stays for now. Either a component that may be about to take it over fails to render, waits for values or is suspended, or the object may belong to an operator that has yet to finalize its custom resources." => "Correct or resume the component that the message names, or find out on the cluster why the custom resources are not finalized. The object is then removed.",
        RemoveFailed: "The agent could not delete or release an object that is no longer wanted." => "Read the server's error in the message, and correct the rights of the agent or the tenant's ServiceAccount, or the webhook that refuses. The agent retries by itself.",
        Reserved: "An object that nothing delivers at present is not removed, because a Binding or component that the hub is holding back may still want it." => "Run `spokesync explain` on the policy or Delivery that the message names, and correct what holds it back. The object is then delivered again or removed.",
        StatusTooLarge: "The object's status on the cluster is larger than 256 KiB, so it is not returned to the hub." => "Make the status smaller, or stop asking for it: remove `wantSingletonReportedState`, `wantMultiWECReportedState` and `statusCollectors` from the clauses that select the object.",
        StoreFailed: "The agent cannot write the Secrets in which it records what it manages, and must do so before it applies anything new." => "Read the error in the message. Check the ResourceQuota of the agent's namespace, and the agent's right to write Secrets there. The agent retries by itself.",
        Suspended: "Changes are stopped by `suspend` on a Source, Delivery, component or WorkloadCluster. Or they are stopped on the cluster, by `spokesync.io/suspend` on the object or the agent's namespace, or by a Flux mark that forbids writing the object." => "Run `spokesync resume KIND/NAME`, with `--component` for a component. On the cluster, remove the annotation or label that the message names.",
        Terminating: "The object is being deleted on the cluster, and waits for its finalizers or for the objects in it." => "Check the controllers of the finalizers that the message names. If the object is still wanted, the agent creates it again once it is gone.",
        Unhealthy: "The object is applied and has failed, such as a failed Job or Pod, or an object for which the `failedIf` of a `readiness` rule is true." => "Find the cause on the cluster with `kubectl describe` or `kubectl logs`, and deliver a corrected object. To replace a Job, set the component's `force` or the annotation `spokesync.io/replace: enabled`.",
        WatchFailed: "The agent cannot list or watch the object's kind, so it writes no object of that kind." => "Read the error in the message. If it is forbidden, add the kind to `rbac.rules` in the agent's chart. The agent retries by itself.",
    }
    "An object that is left in place" {
        Adopted: "The object is no longer wanted, and was not deleted because spokesync did not create it. On a cluster, an Event with this reason records that the agent began to manage an existing object." => "Delete the object yourself, or remove its label `spokesync.io/managed` to take it off the list. To have such objects deleted in future, set `adoption: Own` on the policy or component.",
        HoldsData: "The object is no longer wanted, and was not deleted because it is a CRD, PersistentVolumeClaim, PersistentVolume or WorkloadCluster, whose deletion can lose data." => "Delete the object yourself, or remove its label `spokesync.io/managed` to take it off the list. To have such an object deleted in future, deliver it with the annotation `spokesync.io/prune: enabled`.",
        Marked: "The object is no longer wanted, and was not deleted because of `spokesync.io/prune: disabled`, its component's `prune: false`, or a protecting label or annotation of Flux, Argo CD or Helm." => "Delete the object yourself, or remove its label `spokesync.io/managed` to take it off the list.",
        Occupied: "The Namespace or CRD is no longer wanted, and was not deleted because other objects would have been deleted with it." => "Check what it still holds, and delete it yourself. Or remove its label `spokesync.io/managed` to take it off the list.",
        Orphaned: "The object is no longer wanted, and was not deleted because its Delivery has `deletionPolicy: Orphan`." => "Delete the object yourself, or remove its label `spokesync.io/managed` to take it off the list.",
    }
    "A render" {
        ExpanderUnavailable: "The expander of a `grpc` stage cannot be reached, does not answer in time, or answers with a gRPC error. The cluster keeps what it has." => "Check that the expander runs, and that the Secret `spokesync-expander-NAME` in the hub's namespace has the right `address` and certificates. The hub retries by itself.",
        Incompatible: "The cluster does not meet the Package's `kubernetesVersion` or `requiredAPIs`, or its agent is too old for something that the chart does. The cluster keeps what it has." => "Do what the message calls for: upgrade Kubernetes, install the missing API, or upgrade the agent. Or name a Package that fits the cluster in `packageRef`.",
        LookupFailed: "The hub could not read from the cluster what a chart needs, such as the object of a `lookup`. The cluster keeps what it has." => "If the message says that the read is forbidden, give the agent or the tenant's ServiceAccount that right. The hub retries at least every five minutes, and at once after `spokesync reconcile delivery/NAME`.",
        Reading: "The render waits for an answer: to a `get` stage, or to what a chart needs to know from the cluster." => "If it lasts, check with `spokesync clusters` that the cluster is connected. The render goes on once it is.",
        RenderFailed: "The component could not be rendered, for example because of a missing path or label, invalid YAML, missing values, a file that cannot be decrypted, or an error in a template or chart. The cluster keeps what it has." => "Correct the file or value that the message names. `spokesync render delivery/NAME --cluster CLUSTER` repeats the render on your machine.",
        Rendering: "The hub is rendering this component or another one of the same Delivery, or waits for the cluster to report which kinds it serves." => "",
        Unreachable: "A chart's render could not ask the cluster, because the cluster is disconnected or did not answer within 30 seconds. Status shows this as `Reading`." => "Check with `spokesync clusters` that the cluster is connected. The hub retries by itself.",
        WaitingForValues: "The object or a field that a `get` stage reads does not exist yet, or an expander has asked to be called again later. Earlier stages are delivered, and nothing is pruned." => "If it lasts, create the object that the message names, or correct the stage's `name`, `namespace` or `fields`. For an expander, the message has its own explanation.",
    }
    "A unit on a cluster" {
        Applying: "The cluster has been sent the current content and has yet to confirm it, or is about to get the next Package version of a stepwise upgrade." => "",
        CertificateExpired: "A certificate that a chart generated for this cluster has expired, which makes the cluster `NonCompliant`." => "Run `spokesync reconcile delivery/NAME`. The chart then makes a new certificate, and no password changes.",
        CertificateExpires: "A certificate that a chart generated for this cluster has only a third of its life left, or 30 days if that is less." => "Run `spokesync reconcile delivery/NAME` before it expires. The chart then makes a new certificate, and no password changes.",
        DependantsExist: "The Delivery is being deleted, and its objects stay because another Delivery in its namespace names it in `dependsOn`." => "Delete the Delivery that the message names, or remove the entry from its `dependsOn`.",
        DependencyNotReady: "A component or Delivery that is named in `dependsOn` is not ready on this cluster, so the new revision waits." => "If it lasts, run `spokesync explain delivery/NAME --cluster CLUSTER` for the dependency. Check that it exists and selects this cluster.",
        DryRunPassed: "The Delivery has `dryRun`, and the cluster would accept the rendered objects. Nothing was changed." => "Remove `spec.dryRun` to deliver the objects.",
        Held: "The hub is still reading or transforming the objects that the policy or Binding selects. The cluster keeps what it has meanwhile." => "",
        LeftBehind: "A component is still on the cluster although its Delivery is gone or has lost its TenantGrant, because the agent cannot remove it. Or its Facade instance was lost when the Facade's CRD was deleted." => "Correct what the message names, for example by binding the roles of the tenant's ServiceAccount again until the objects are gone. For a lost instance, see `CRDDeleted`.",
        NotSynced: "An error on the hub keeps some or all of the objects of a policy or Binding from the cluster, such as an invalid spec, a template error or a kind that cannot be listed." => "Correct what `status.errors` of the policy or Binding lists.",
        RemovalBlocked: "A component is being removed from the cluster, and cannot go on. A delete hook or a deletion has failed, a finalizer is stuck, or another component that may take over its objects is broken or suspended. `spokesync status` also says it of a single object that cannot be removed." => "Correct the object or the component that the message names. `spokesync reconcile delivery/NAME` runs a failed hook again.",
        Removing: "The component's objects are being removed from the cluster." => "If it lasts, look at the WorkloadCluster's condition `DeletionsHeld`: the removal may need `spokesync confirm CLUSTER`.",
        Retained: "The Delivery no longer selects the cluster, which keeps its objects unchanged because of `keepOnSelectorMismatch` or `dryRun`." => "Select the cluster again to update the objects, or clear that field to have them removed.",
        SiblingFailed: "The component's new revision waits, because another component of the same Delivery has failed on this cluster." => "Correct the component that the message names, or set `spec.continueOnError`.",
        StoppedByConflict: "The component's new revision waits, because the Delivery has `stopOnConflict` and one of its components has a `Conflict` on this cluster." => "Resolve the conflict of the component that the message names, or remove `spec.stopOnConflict`.",
        TenantsCluster: "A tenant has enrolled the cluster, and no selector of the Delivery asks for such a cluster explicitly. The cluster keeps what it has, and gets no change." => "If the tenant may read what the Delivery sends, add a selector for the label `spokesync.io/owner-namespace` or for the cluster's name. Otherwise, change `clusterSelectors` so that it does not match the cluster.",
        Timeout: "A wave of objects or a hook did not become ready within the component's `timeout`. The agent keeps trying." => "Look on the cluster at the object that the message names. If it only needs more time, raise the component's `timeout`.",
    }
    "A rollout" {
        CheckFailed: "The cluster has failed one of its step's `checks`, so it counts as failed although it may be healthy." => "Read the measurement or the error in the message. Deliver a corrected revision, or run the checks again with `spokesync rollout retry KIND/NAME`.",
        RevisionUnavailable: "The cluster is to get an earlier revision, for an undo or as the last approved one, and the hub can no longer have that revision. The cluster keeps what it has." => "Restore the Source, the Package or the Secret that the message names. Or deliver a new revision, or go to another with `spokesync rollout undo KIND/NAME --to N`.",
        Undone: "The reason of a policy's condition `Caveat`: clusters get an earlier revision in place of the newest, after `spokesync rollout undo`." => "Correct the inputs, which ends the undo. To deliver the newest revision after all, run `spokesync rollout undo KIND/NAME --to N` with its number.",
        NoEarlierUnit: "The rollout was rolled back, but this cluster had no earlier content to go back to, so it keeps the failed revision." => "Deliver a corrected revision, or run `spokesync rollout retry KIND/NAME` if the cause was outside the revision.",
        ProgressDeadlineExceeded: "The cluster was not connected and healthy within `rollout.progressDeadline` after its turn began, so it counts as failed." => "Correct the cause in the message, or raise `rollout.progressDeadline`. `spokesync rollout retry KIND/NAME` gives the failed clusters a new deadline.",
        RolledBack: "Too many clusters failed in a rollout with `onFailure: Rollback`, so the clusters that had the revision go back to what they ran before." => "See the cause with `spokesync rollout status KIND/NAME`. Deliver a corrected revision, or start the same one again with `spokesync rollout retry KIND/NAME`.",
        RolloutHalted: "Too many clusters failed in a rollout with `onFailure: Halt`. No further cluster gets the revision, and those that have it keep it." => "See the cause with `spokesync rollout status KIND/NAME`. The rollout goes on when the failed clusters recover or get a corrected revision, or after `spokesync rollout retry KIND/NAME`.",
        RolloutWaiting: "The cluster keeps what it has, because its turn in the rollout has not come, or the rollout is paused or has stopped. With an old agent, the removal of a component also waits like this until the rollout ends." => "`spokesync rollout status KIND/NAME` shows what the rollout waits for. If it is paused, run `spokesync rollout resume KIND/NAME`, and if it awaits an approval, `spokesync rollout approve KIND/NAME`.",
    }
    "A policy or a Delivery" {
        Available: "The condition `Ready` or `Healthy` of a policy or Binding is true, or the condition `Ready` of a WorkloadCluster is." => "",
        Compliant: "Every component of the Delivery is ready at its current revision on every selected cluster, apart from what is suspended." => "",
        Creating: "The policy or Binding is being delivered: some clusters have yet to confirm the current content, and none reports a problem." => "If it lasts, see `status.waitingFor` for the clusters, and `status.rollout` if the policy has a rollout.",
        Deleting: "The policy or Delivery is being deleted. A Delivery stays until its connected clusters have removed its objects, and no other Delivery in its namespace depends on it." => "If it lasts, read what a Delivery waits for in the message, or look at a policy's `metadata.finalizers`. Held deletions need `spokesync confirm CLUSTER`.",
        Delivered: "An Event which says that the current generation of the policy, Binding or Delivery is on all its clusters." => "",
        DependencyCycle: "Components or Deliveries depend on each other in a cycle through `dependsOn`. Clusters keep what they have." => "Remove one of the `dependsOn` entries that form the cycle.",
        MayDiffer: "The reason of the condition `Caveat`. The Delivery is ready, but an undo is in force, a component or Source is suspended, a removal waits, a generated certificate expires soon, or a tenant's cluster gets no changes." => "The message says which. See `Undone`, `Suspended`, `RemovalWaits`, `CertificateExpires` or `TenantsCluster`.",
        NoClustersSelected: "The Delivery selects no cluster." => "Compare `clusterSelectors` with the labels that `spokesync clusters` shows. For a tenant, the TenantGrant's `clusterSelectors` must match too.",
        Pending: "The Delivery is not ready on this cluster, and none of its components has a state there yet." => "",
        ReconcileError: "On the condition `Synced`: the hub cannot resolve the policy or Binding in full. On `StatusCollectorsAvailable`: a StatusCollector that it names is missing or invalid." => "Correct what `status.errors` lists, or create or correct the StatusCollectors that the message names.",
        ReconcilePaused: "On a policy or Binding: a change waits for a suspension to end, or the rollout is paused. On a WorkloadCluster: the cluster is suspended." => "Run `spokesync resume wec/NAME` or `spokesync rollout resume bp/NAME`, or remove from the cluster the annotation that the message names.",
        ReconcileSuccess: "The condition `Synced` or `StatusCollectorsAvailable` of a policy or Binding is true." => "",
        Unavailable: "On the condition `Ready`: the policy or Binding is not `Synced`, selects no cluster, has a stopped rollout, or has a problem on a cluster. On `Healthy`: it is not `Ready`, or some object is not healthy." => "Read the message, `status.errors` and `status.problems`, or run `spokesync explain policy/NAME`.",
    }
    "Any kind on the hub" {
        Accepted: "The TenantGrant, CustomTransform or StatusCollector is valid." => "",
        Invalid: "An Event or FleetReport problem which says that a CustomTransform or StatusCollector has errors. The transform's faulty entries are skipped, and the collector is treated as missing." => "Correct what the object's `status.errors` lists.",
        InvalidSpec: "The spec of a Source, Package, Delivery, Facade, instance or TenantGrant has an error that the API server's validation did not catch. Clusters keep what they have." => "Correct the field that the message names. A Package cannot be changed, so delete it and create it again.",
        Loading: "The hub is still preparing something that the object needs, such as listing ConfigMaps and Secrets, pinning a Package, storing a finalizer or updating a Facade's CRD." => "",
        NamespaceNotServed: "The Source, Package, Delivery or instance is outside the hub's namespace, and no valid TenantGrant selects its namespace." => "Create the object in the hub's namespace, or have a TenantGrant select its namespace with `namespaceSelectors`.",
        NotFound: "A Secret or ConfigMap that a Source names in `secretRef`, `certSecretRef`, `verify` or `configMap` does not exist." => "Create it in the Source's namespace, or correct the name.",
        ReadFailed: "The hub cannot list the ConfigMaps or Secrets of the object's namespace, or is forbidden to watch the instances of a Facade." => "Read the error in the message. If it is forbidden, give the hub the right to list and watch that kind, for example with `rbac.rules` in its chart. The hub retries by itself.",
    }
    "A Source or a Package" {
        ArtifactUnavailable: "The hub cannot fetch the content that a Package is pinned to again, as it must after a restart. Or the cluster is at an intermediate version of an upgrade whose Package cannot be used at present. Clusters keep what they have." => "Restore the Source or the pinned content that the message names, or create a Package with a new version and use that.",
        DuplicateVersion: "An older Package in the same namespace has the same `family` and `version`, so this one cannot be used." => "Delete one of the two Packages. To publish changed content, create a Package with a new `version`.",
        FetchFailed: "The hub could not fetch the Source, or a chart from it. The files of the last successful fetch stay in use." => "Read the error in the message, and check the URL, the `ref` or chart version, and the credentials in `secretRef`. The hub retries within about a minute, and at once after `spokesync reconcile source/NAME`.",
        Fetched: "The last fetch of the Source succeeded. The message has the revision." => "",
        Fetching: "The hub is fetching the Source, a chart or the content of a Package." => "",
        InUse: "The Package is being deleted, and stays usable while a Delivery or Facade names it or a cluster may still run it." => "Point the `packageRef` of the Delivery or Facade that the message names to another Package, and let its clusters upgrade. The Package then goes by itself.",
        InvalidContent: "A stage of the Package names a path, chart folder or values file that its Source lacks, or has inline text that does not parse. The Package is not pinned yet." => "Add the missing file to the Source, and the hub tries again by itself. If the error is in the Package's spec, delete the Package and create it again.",
        NoUpgradePath: "No chain of ready Packages leads from the version on the cluster to the one in `packageRef`, or the two are of different families. The cluster keeps what it has." => "Create the intermediate Packages that `upgradesFrom` requires, or set the component's `upgradePolicy: Direct`.",
        PackageNotFound: "The Package that a component or Facade names in `packageRef` does not exist. Clusters keep what they have." => "Create the Package, or correct `packageRef`. A Facade's Package must be in the hub's namespace.",
        PackageNotGranted: "A tenant's Delivery names a Package in the hub's namespace that no TenantGrant lets it use on this cluster, or that does not exist." => "Check the name in `packageRef`, and have the Package's labels match `packageSelectors` of a TenantGrant that covers the namespace and the cluster.",
        Pinned: "The Package is valid and can be used. Its content is fixed, whatever happens to its Sources." => "",
        SourceNotFound: "The Source that a stage names in `sourceRef` does not exist. Clusters keep what they have." => "Create the Source in the namespace of the Delivery or Package, or correct `sourceRef`.",
        VerificationFailed: "The Source has `verify`, and its commit, tag, artifact or chart has no signature by a trusted key. That content is not rendered, and clusters keep what they have." => "Sign the content with a trusted key, or add the signer's public key to the Secret in `verify.secretRef`.",
    }
    "A Facade or an instance" {
        CRDDeleted: "The Facade's CRD was deleted, which deletes all its instances. Clusters keep the objects of those instances." => "Create the instances that you want again. Then remove the Facade's annotation `spokesync.io/crd-deleted`, and the objects that no instance wants are deleted.",
        CRDExists: "The Facade has a schema, but a CRD of its name already exists and was not made by a Facade." => "Remove `simpleSchema` or `openAPIV3Schema` to serve the existing CRD, or create the Facade under another group or plural.",
        CRDMismatch: "The CRD does not fit the Facade. It is not namespaced, has another kind, does not serve the Facade's version, has a name that is already taken, or lacks the `status.rollout` that a rollout needs." => "Correct the CRD as the message says, or create the Facade again with a `version` and `names` that fit.",
        CRDNotFound: "The Facade has no schema, so it serves an existing CRD, but there is no CRD of its name." => "Install the CRD, or give the Facade a `simpleSchema` or `openAPIV3Schema`.",
        FacadeInvalid: "The instance's Facade is invalid, or a change to its schema cannot be made. The instance's clusters keep what they have." => "Correct what the Facade's condition `Ready` names.",
        FacadeTerminating: "The instance was created while its Facade was being deleted, so it is not delivered." => "Delete the instance. Create it again once the Facade has gone and has been created anew.",
        IncompatibleSchema: "The Facade's new schema would remove a field, change its type, or require a field that has no default, while there are instances. The CRD stays as it was." => "Undo that part of the change, or give the required field a default. To make the change anyway, first delete all instances.",
        InstancesExist: "The Facade is being deleted, and stays while there are objects of its kind. It goes on serving them." => "Delete the instances, which `kubectl get PLURAL.GROUP --all-namespaces` lists. The Facade then goes by itself.",
        InvalidSchema: "The API server refuses the CRD that the hub generated from the Facade's schema. An existing CRD stays as it was." => "Read the server's error in the message, and correct `simpleSchema` or `openAPIV3Schema`.",
        InvalidStatus: "For some instance, an expression in the Facade's `statusFrom` fails or gives a value that does not fit the schema, so its status lacks that field." => "Correct the expression in `statusFrom`, or the field's type in the schema. The message names the instance.",
        Served: "The Facade's kind is served, and its Package can be used." => "",
        ServedWithoutStatus: "The Facade's kind is served, but its existing CRD lacks a status subresource with the hub's fields. Its instances may show only in the clusters' reports, and `spokesync wait` cannot wait for them." => "Give the CRD a status subresource, with `x-kubernetes-preserve-unknown-fields: true` on `status`.",
    }
    "A cluster" {
        AgentInstalled: "An Event on a Cluster API Cluster which says that the hub has installed the agent. The cluster joins once the agent runs." => "",
        AwaitingConfirmation: "The deletion brake holds deletions on the cluster, because they would remove much of what it has, or because the cluster has joined again or the hub was installed anew. Applies go on." => "Run `spokesync confirm CLUSTER`, which lists the objects and asks before they are removed. If the change was a mistake, restore what selected them instead.",
        CatchingUp: "Removals on the cluster wait until the hub is sure that no other owner wants the objects, and one of its watches, fetches or renders is slow or failing. Applies go on." => "If it lasts, correct the cause that the message names. The removals then go ahead without a confirmation.",
        CleanedUp: "An Event on a Cluster of Cluster API: its load balancers, and its volumes if asked, are gone, and its deletion goes on." => "",
        CleanupFailed: "An Event on a Cluster of Cluster API: the hub cannot clean up the cluster before it is deleted. The deletion waits, unless the cluster's kubeconfig or its control plane is gone." => "Make the cluster's API server reachable, or annotate the Cluster with `spokesync.io/cleanup=None` and delete its load balancers at the cloud yourself.",
        ClockSkew: "The agent is connected, but the cluster's clock differs from the hub's by a minute or more. A difference of up to an hour is tolerated." => "Synchronize the clocks of the cluster and the hub, for example with NTP.",
        DeletionsHeld: "An Event or FleetReport problem which says that the cluster's condition `DeletionsHeld` is true." => "See that condition's reason: `AwaitingConfirmation` needs `spokesync confirm CLUSTER`, and `CatchingUp` ends when the hub has caught up.",
        Disconnected: "The cluster's agent is not connected, so the cluster gets no changes and the hub does not know its state. A running agent goes on repairing drift." => "Check that the agent runs and can reach the hub's address. Its log on the cluster has the cause. It reconnects and catches up by itself.",
        DuplicateIdentity: "Two agents with the same certificate keep displacing each other, as happens when the disk of a joined cluster is copied." => "Stop the agent on the copy. Build that cluster from an image made before Kubernetes first started on it, and join it under a name of its own.",
        EnrolmentFailed: "An Event on a Cluster API Cluster which says that the hub cannot install the agent yet." => "Correct the cause in the message, such as a missing ConfigMap `spokesync-enrolment` in the hub's namespace, or a missing or unusable Secret `NAME-kubeconfig`. The hub retries by itself.",
        NoneHeld: "No deletions are held on the cluster." => "",
        NotJoined: "The WorkloadCluster exists, but no agent has joined under its name, or its identity was removed." => "Run `spokesync token create --cluster NAME`, and install the agent with that token. If the hub is enrolling the cluster, the message says how that stands.",
        Ready: "An Event which says that the cluster's agent is connected and the cluster is not suspended." => "",
        StreamClosed: "The reason of the condition `Connected` when the cluster has joined, but its agent has no stream open to the hub." => "Check that the agent runs and can reach the hub's address. Its log on the cluster has the cause. It reconnects by itself.",
        StreamOpen: "The cluster's agent has a stream open to the hub." => "",
    }
    "A Notifier" {
        Listening: "The Notifier's Secret can be used, and its last notification has arrived, if there was any." => "",
        SendFailed: "The receiver cannot be reached, or has refused a notification. The notifications wait in `status.outbox`, but for one that the receiver calls malformed." => "Check the receiver, and `address` and `token` in the Secret. The hub retries at least every five minutes, and at once when the Secret changes.",
    }
    "The whole fleet" {
        NoProblems: "No cluster and no object that configures the hub has a problem." => "",
        Problems: "Some cluster, or some object that configures the hub, has a problem. The message names the first." => "Run `spokesync status`, or read `status.problems` in `kubectl get fleetreport fleet -o yaml`.",
    }
}

impl Reason {
    pub fn is_none(&self) -> bool {
        *self == Self::None
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Reason {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(String::deserialize(deserializer)?.as_str().into())
    }
}

/// The schema allows any string, so that a later version can add reasons.
impl JsonSchema for Reason {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        String::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_word_is_stored_as_it_was_read() {
        let words = json!(["", "CRDDeleted", "FromALaterAgent"]);
        let reasons: Vec<Reason> = serde_json::from_value(words.clone()).unwrap();
        assert_eq!(reasons, [Reason::None, Reason::CRDDeleted, Reason::Other("FromALaterAgent".into())]);
        assert_eq!(json!(reasons), words);
    }
}
