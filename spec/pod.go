package spec

import (
	"strings"

	"github.com/gpurun/gpurun/policy"
)

// The annotations of containerd's CRI. The pod's UID came in 1.6.11.
const (
	kindAnnotation      = "io.kubernetes.cri.container-type"
	namespaceAnnotation = "io.kubernetes.cri.sandbox-namespace"
	uidAnnotation       = "io.kubernetes.cri.sandbox-uid"
	nameAnnotation      = "io.kubernetes.cri.container-name"
)

// PodAnnotations returns the annotations that mark a container of a pod.
func PodAnnotations(namespace, uid, container string) map[string]string {
	return map[string]string{kindAnnotation: "container", namespaceAnnotation: namespace, uidAnnotation: uid, nameAnnotation: container}
}

// pod reads the annotations that containerd's CRI sets last, over any of the
// pod's own; it copies none from the image. Under other engines, an image that
// forges them gains no GPU: there it may name any.
func (s *Spec) pod() *policy.Pod {
	annotations := s.annotations
	pod := policy.Pod{}
	kind, isCRI := annotations[kindAnnotation]
	// podman sets CRI-O's ContainerType too, but never its Metadata.
	if _, isCRIO := annotations["io.kubernetes.cri-o.Metadata"]; isCRIO {
		// CRI-O copies in a pod's own annotations, so no name can be believed.
		kind = annotations["io.kubernetes.cri-o.ContainerType"]
	} else if isCRI {
		pod.Namespace, pod.UID, pod.Container = annotations[namespaceAnnotation], annotations[uidAnnotation], annotations[nameAnnotation]
	} else if pod.UID, pod.Container = s.podByMount(); pod.UID == "" {
		return nil
	}
	// No engine gives a sandbox chosen GPUs, so that claim would only skip checks.
	if kind == "sandbox" {
		access := s.access()
		pod.Sandbox = access.Privileged || len(access.Held) == 0
	}
	_, pod.MountedChannels = s.mountedNames()
	return &pod
}

// podByMount names a container of cri-dockerd's, which has no annotations, by the
// file for its termination message. The kubelet mounts one into every container,
// and only a hostPath volume could have such a source.
func (s *Spec) podByMount() (uid, container string) {
	const randomDigits = 8
	for _, mount := range s.mounts.items {
		if !strings.Contains(mount.value.Source, "/containers/") {
			continue
		}
		// pods/UID/containers/NAME/RANDOM, under a root that is the kubelet's choice.
		p := strings.Split(mount.value.Source, "/")
		if p = p[max(0, len(p)-5):]; len(p) == 5 && p[0] == "pods" && p[2] == "containers" && len(p[4]) == randomDigits &&
			strings.Trim(p[4], "0123456789abcdef") == "" {
			return p[1], p[3]
		}
	}
	return "", ""
}

func (s *Spec) mountedDevices() []string {
	gpus, _ := s.mountedNames()
	return gpus
}

// mountedNames returns the devices that the device plugin names by mounts. A pod
// can make such mounts too, so they are a request, held to its allocation.
func (s *Spec) mountedNames() (gpus, channels []string) {
	var destinations []string
	for _, mount := range s.mounts.items {
		if mount.value.Source == "/dev/null" {
			destinations = append(destinations, mount.value.Destination)
		}
	}
	return policy.MountedNames(destinations)
}
