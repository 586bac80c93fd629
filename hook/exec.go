package hook

import (
	"bytes"
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/userns"
	"github.com/tidwall/gjson"
	"golang.org/x/sys/unix"

	"github.com/gpurun/gpurun/internal/program"
	"github.com/gpurun/gpurun/spec"
)

// mendProcess gives an exec the variables that gpurun set in its container. On
// any error it changes nothing: probes and debugging must work.
func mendProcess(line commandLine, runtime string) {
	if line.flag("process") == "" {
		return // the runtime then starts from the container's own process
	}
	s, err := specOf(line, runtime)
	if err != nil {
		return
	}
	original, err := os.ReadFile(line.flag("process"))
	if err != nil {
		return
	}
	mended, err := s.ExecProcess(original)
	if err != nil || bytes.Equal(mended, original) {
		return
	}
	// The runtime inherits the mended copy, so the caller's file stays as it is
	// and nothing is left to clean up.
	fd, err := unix.MemfdCreate("process.json", 0)
	if err != nil {
		return
	}
	if n, err := unix.Write(fd, mended); err == nil && n == len(mended) {
		line.setFlag("process", "/proc/self/fd/"+strconv.Itoa(fd))
	}
}

// specOf returns the spec of a container that exists.
func specOf(line commandLine, runtime string) (*spec.Spec, error) {
	bundle := bundleInStateFile(line, runtime)
	if bundle == "" {
		args := []string{"state", line.id}
		if root := line.flag("root"); root != "" {
			args = append([]string{"--root", root}, args...)
		}
		// The runtime finds its default root through the caller's environment.
		state, err := program.Output(exec.Command(runtime, args...), 5*time.Second)
		if err != nil {
			return nil, err
		}
		bundle = gjson.GetBytes(state, "bundle").Str
	}
	return loadSpec(spec.InBundle(bundle, specName))
}

// bundleInStateFile reads runc's or crun's own record of a container, since
// asking them would add half again to every exec. It returns "" if it cannot.
func bundleInStateFile(line commandLine, runtime string) string {
	runDir := "/run"
	if os.Geteuid() != 0 || userns.RunningInUserNS() {
		runDir = os.Getenv("XDG_RUNTIME_DIR")
	}
	dir := filepath.Join(cmp.Or(line.flag("root"), filepath.Join(runDir, filepath.Base(runtime))), line.id)
	if state, err := os.ReadFile(filepath.Join(dir, "state.json")); err == nil {
		// An image's annotations are labels too, but runc's own comes last.
		bundle := ""
		for _, label := range gjson.GetBytes(state, "config.labels").Array() {
			if value, ok := strings.CutPrefix(label.Str, "bundle="); ok {
				bundle = value
			}
		}
		return bundle
	}
	status, _ := os.ReadFile(filepath.Join(dir, "status"))
	return gjson.GetBytes(status, "bundle").Str
}
