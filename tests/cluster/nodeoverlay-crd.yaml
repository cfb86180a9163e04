# The part of NodeOverlay's schema that gpuslice writes, after github.com/kubernetes-sigs/karpenter at 070022d.
# Copyright The Kubernetes Authors, under Apache-2.0.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: nodeoverlays.karpenter.sh}
spec:
  group: karpenter.sh
  names: {kind: NodeOverlay, plural: nodeoverlays}
  scope: Cluster
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [requirements]
              properties:
                capacity: {type: object, additionalProperties: {x-kubernetes-int-or-string: true}}
                requirements:
                  type: array
                  items:
                    type: object
                    required: [key, operator]
                    properties:
                      key: {type: string}
                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist, Gt, Lt]}
                      values: {type: array, items: {type: string}}
