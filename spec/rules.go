package spec

import (
	"slices"
	"strconv"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// enforcesRules is false for a rootless engine. Its specs may hold rules, but no
// runtime can load them there, and its containers open the nodes that are bound in.
func (s *Spec) enforcesRules() bool { return !s.inUserNamespace }

func (s *Spec) mayOpen(major, minor int64) bool {
	return !s.enforcesRules() || s.rulesAllow(major, minor)
}

// rulesAllow reports whether a character device may be read and written. The
// last rule that matches decides, and none denies.
func (s *Spec) rulesAllow(major, minor int64) bool {
	allows := func(access string) bool {
		for _, item := range slices.Backward(s.rules.items) {
			r := item.value
			if coversEveryDevice(r) || r.Type == "c" && concerns(r, major, minor) && strings.Contains(r.Access, access) {
				return r.Allow
			}
		}
		return false
	}
	return allows("r") && allows("w")
}

// coversEveryDevice reads a rule as runc and the kernel do: one for every type
// covers everything, whatever its numbers and access.
func coversEveryDevice(r specs.LinuxDeviceCgroup) bool { return r.Type == "" || r.Type == "a" }

func matches(rule *int64, number int64) bool { return rule == nil || *rule == -1 || *rule == number }

func concerns(r specs.LinuxDeviceCgroup, major, minor int64) bool {
	return matches(r.Major, major) && matches(r.Minor, minor)
}

func concernsGPUs(r specs.LinuxDeviceCgroup) bool {
	return r.Type == "c" && matches(r.Major, gpuMajor) && strings.ContainsAny(r.Access, "rw")
}

// unclearRule returns a rule that opens every device under runc, but only those
// that it names under crun with cgroup v2. No mask is right for both.
func (s *Spec) unclearRule() string {
	for _, item := range slices.Backward(s.rules.items) {
		if r := item.value; coversEveryDevice(r) {
			readsAndWrites := r.Access == "" || strings.Contains(r.Access, "r") && strings.Contains(r.Access, "w")
			if whole := readsAndWrites && concerns(r, anyNumber, anyNumber); r.Allow && !whole && s.enforcesRules() {
				return "a " + ruleNumber(r.Major) + ":" + ruleNumber(r.Minor) + " " + r.Access
			}
			break
		}
	}
	return ""
}

func ruleNumber(number *int64) string {
	if matches(number, anyNumber) {
		return "*"
	}
	return strconv.FormatInt(*number, 10)
}

func allowRule(kind string, major, minor int64) specs.LinuxDeviceCgroup {
	return specs.LinuxDeviceCgroup{Allow: true, Type: kind, Major: &major, Minor: &minor, Access: "rw"}
}

// denyByDefault shuts out the GPUs that no rule allows. runc does that itself,
// but crun may not, and podman writes no such rule for a container with a user
// namespace. The spec's other nodes stay open, unless a rule says how far.
func (s *Spec) denyByDefault() {
	if !s.enforcesRules() || s.rules.contains(coversEveryDevice) {
		return
	}
	rules := []specs.LinuxDeviceCgroup{{Access: "rwm"}}
	for _, d := range s.nodes.values() {
		hasRule := s.rules.contains(func(r specs.LinuxDeviceCgroup) bool {
			return r.Type == d.Type && concerns(r, d.Major, d.Minor) && strings.ContainsAny(r.Access, "rw")
		})
		if !hasRule && (d.Type == "b" || d.Type == "c") && !strings.HasPrefix(d.Path, gpuNodePrefix) && !isGPU(d.Path, d.Major, d.Minor) {
			rules = append(rules, allowRule(d.Type, d.Major, d.Minor))
		}
	}
	s.rules.prepend(rules...)
}
