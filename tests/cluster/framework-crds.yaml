# The fields that the manual's recipes write, with the names, types and rules that their projects give them. After:
#   github.com/kubernetes-sigs/kueue at ff69552, copyright The Kubernetes Authors
#   github.com/kserve/kserve at aaac4e2, copyright The KServe Authors
#   github.com/ray-project/kuberay at feeaf72, copyright its authors
# All three are under Apache-2.0.
# Kueue reads this kind from a file, and has no CRD for it. This one follows its Go types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: configurations.config.kueue.x-k8s.io
spec:
  group: config.kueue.x-k8s.io
  names: {kind: Configuration, plural: configurations}
  scope: Cluster
  versions:
    - name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            resources:
              type: object
              properties:
                excludeResourcePrefixes: {type: array, items: {type: string}}
                transformations:
                  type: array
                  items:
                    type: object
                    required: [input]
                    properties:
                      input: {type: string}
                      strategy: {type: string, enum: [Retain, Replace]}
                      outputs: {type: object, additionalProperties: {x-kubernetes-int-or-string: true}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterqueues.kueue.x-k8s.io
spec:
  group: kueue.x-k8s.io
  names: {kind: ClusterQueue, plural: clusterqueues}
  scope: Cluster
  versions:
    - name: v1beta2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                namespaceSelector: {type: object}
                resourceGroups:
                  type: array
                  maxItems: 16
                  items:
                    type: object
                    required: [coveredResources, flavors]
                    x-kubernetes-validations:
                      - rule: self.flavors.all(flavor, size(flavor.resources) == size(self.coveredResources))
                    properties:
                      coveredResources: {type: array, maxItems: 64, items: {type: string}}
                      flavors:
                        type: array
                        maxItems: 64
                        items:
                          type: object
                          required: [name, resources]
                          properties:
                            name: {type: string}
                            resources:
                              type: array
                              maxItems: 64
                              items:
                                type: object
                                required: [name, nominalQuota]
                                properties:
                                  name: {type: string}
                                  nominalQuota: {x-kubernetes-int-or-string: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.serving.kserve.io
spec:
  group: serving.kserve.io
  names: {kind: InferenceService, plural: inferenceservices}
  scope: Namespaced
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [predictor]
              properties:
                predictor:
                  type: object
                  properties:
                    model:
                      type: object
                      properties:
                        modelFormat: {type: object, required: [name], properties: {name: {type: string}}}
                        storageUri: {type: string}
                        resources:
                          type: object
                          properties:
                            limits: {type: object, additionalProperties: {x-kubernetes-int-or-string: true}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rayclusters.ray.io
spec:
  group: ray.io
  names: {kind: RayCluster, plural: rayclusters}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [headGroupSpec]
              properties:
                headGroupSpec:
                  type: object
                  required: [template]
                  properties:
                    template: {type: object, x-kubernetes-preserve-unknown-fields: true}
                workerGroupSpecs:
                  type: array
                  items:
                    type: object
                    required: [groupName, minReplicas, maxReplicas, template]
                    properties:
                      groupName: {type: string}
                      replicas: {type: integer}
                      minReplicas: {type: integer}
                      maxReplicas: {type: integer}
                      rayStartParams: {type: object, additionalProperties: {type: string}}
                      template: {type: object, x-kubernetes-preserve-unknown-fields: true}
