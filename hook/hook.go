// Package hook holds the entry points that engines call: the runtime wrapper,
// podman's precreate hook, and the prestart hook. Each reads a spec, takes the
// one path through package plan, and reports in the way that its caller shows.
package hook

import (
	"strings"

	"github.com/moby/sys/userns"

	"github.com/gpurun/gpurun/internal/config"
	"github.com/gpurun/gpurun/internal/journal"
	"github.com/gpurun/gpurun/internal/plan"
	"github.com/gpurun/gpurun/internal/rootfs"
	"github.com/gpurun/gpurun/policy"
	"github.com/gpurun/gpurun/spec"
)

// A pass is one way in at work on one container.
type pass struct {
	config config.Config
	// configErr refuses GPU containers, and no others.
	configErr error
	log       journal.Decision
	// judged is set once the container has turned out to want GPUs.
	judged bool
}

func newPass(via, container string) *pass {
	p := &pass{log: journal.Decision{Via: via, Container: container}}
	p.config, p.configErr = config.Load()
	return p
}

func loadSpec(path string) (*spec.Spec, error) { return spec.Load(path, userns.RunningInUserNS()) }

func (p *pass) decide(req policy.Request) (plan.Decision, error) {
	if p.judged = true; p.configErr != nil {
		return plan.Decision{}, p.configErr
	}
	return plan.Decide(p.config, req)
}

// edit gives a container its GPUs, and returns its new spec if that differs.
// vet sees what would be granted, before anything is written.
func (p *pass) edit(s *spec.Spec, bundle string, vet func(spec.Identity) error) ([]byte, error) {
	s.Undo(p.config.StageDir())
	if req := s.Request(); req.Void() {
		if err := vet(spec.Identity{}); err != nil {
			return nil, err
		}
	} else if err := p.grant(s, req, bundle, vet); err != nil {
		return nil, err
	}
	return s.Marshal()
}

func (p *pass) grant(s *spec.Spec, req policy.Request, bundle string, vet func(spec.Identity) error) error {
	decision, err := p.decide(req)
	if err != nil {
		return err
	}
	if decision.Grant.Void {
		p.log.Warnings = decision.Grant.Warnings
		return vet(spec.Identity{})
	}
	root, err := rootfs.Open(s.Rootfs(bundle))
	if err != nil {
		return err
	}
	defer root.Close()
	edits, err := decision.Plan(plan.ContainerOf(s, root))
	if err != nil {
		return err
	}
	if err := vet(edits.Spec.Identity); err != nil {
		return err
	}
	if err := edits.Prepare(); err != nil {
		return err
	}
	if err := root.Apply(edits.Image.Edits, rootOwner(s, root)); err != nil {
		return err
	}
	s.Apply(edits.Spec)
	p.log.Note(decision.Grant.Devices, req.Env, edits.Spec.Env, edits.Warnings)
	return nil
}

func rootOwner(s *spec.Spec, root *rootfs.Root) rootfs.Owner {
	if uid, gid, stated := s.RootOwner(); stated {
		return rootfs.Owner{UID: uid, GID: gid}
	}
	return root.Owner()
}

func anyIdentity(spec.Identity) error { return nil }

// conclude logs the outcome, and turns any failure into a refusal.
func (p *pass) conclude(err error) error {
	if err != nil {
		p.log.Refusal = policy.AsRefusal(err)
		err = p.log.Refusal
	}
	if p.judged || err != nil {
		journal.Write(p.config.Log, p.log)
	}
	return err
}

// Message words a failure for an engine to show. Where podman spots one of these
// phrases it prints only that line, and docker changes its exit status.
func Message(err error) string {
	return "gpurun: " + strings.NewReplacer(
		"permission denied", "access is denied",
		"operation not permitted", "the operation is not permitted",
		"no such file or directory", "it does not exist",
		"executable file not found in", "no such program in",
	).Replace(err.Error())
}
