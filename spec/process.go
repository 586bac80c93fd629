package spec

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/gpurun/gpurun/policy"
)

// ExecProcess returns the process file of an exec with the variables that
// gpurun set in the container. Engines build that file from their own record
// of the container, which lacks them. A value given to exec is left alone.
func (s *Spec) ExecProcess(text []byte) ([]byte, error) {
	r, ok := s.record()
	if !ok {
		return text, nil
	}
	process, err := parseObject(string(text))
	if err != nil {
		return nil, err
	}
	env := listOf(process.get("env"), gjson.Result.String)
	container, exec := s.Env(), policy.Env(env.values())
	for _, c := range r.Env {
		final, inContainer := container.Lookup(c.Name)
		if given, inExec := exec.Lookup(c.Name); inContainer && (!inExec || slices.Contains(c.Before, given)) {
			setVariable(&env, c.Name, final)
		}
	}
	return spliceText(string(text), env.editAt("env"))
}

// setVariable replaces every setting of a variable, in the place of the first,
// and returns the values that it had.
func setVariable(env *list[string], name string, values ...string) (before []string) {
	prefix, at := name+"=", len(env.items)
	for i, entry := range env.items {
		if value, ok := strings.CutPrefix(entry.value, prefix); ok {
			before, at = append(before, value), min(at, i)
		}
	}
	if slices.Equal(before, values) {
		return before
	}
	env.remove(func(entry string) bool { return strings.HasPrefix(entry, prefix) })
	settings := make([]string, len(values))
	for i, value := range values {
		settings[i] = prefix + value
	}
	env.insert(at, settings...)
	return before
}
