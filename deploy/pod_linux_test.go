package deploy_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A pod runs its containers as processes, each with the user, capabilities, mounts and
// variables of its specification, on a read-only root and in the pod's own network.
// It is never restarted: any exit that was not asked for fails the test.
type pod struct {
	Metadata metadata
	Spec     podSpec

	nodes   *nodes
	alive   context.Context // until the pod is deleted
	stop    context.CancelFunc
	address string
	// The status of the last answer to each probe.
	readiness, liveness atomic.Int32
}

func (p *pod) dir() string { return scratch + "/pods/" + p.Metadata.UID }
func (p *pod) log() string { return p.dir() + "/log" }
func (p *pod) path() string {
	return in(p.Metadata.Namespace, "pods/"+p.Metadata.Name)
}
func (p *pod) isReady() bool { return p.readiness.Load() == http.StatusOK }
func (p *pod) isLive() bool  { return p.liveness.Load() == http.StatusOK }

func (p *pod) is(namespace, component string) bool {
	return p.Metadata.Namespace == namespace && p.Metadata.Labels["app.kubernetes.io/component"] == component
}

func (p *pod) run() (err error) {
	if p.address, err = newHost(); err != nil {
		return err
	}
	if err := p.report(false); err != nil {
		return err
	}
	for _, c := range p.Spec.InitContainers {
		cmd, err := p.start(c)
		if err == nil {
			err = cmd.Wait()
		}
		if err != nil && p.alive.Err() == nil {
			return fmt.Errorf("%s: %w", c.Name, err)
		}
	}
	if err := p.runMain(p.Spec.Containers[0]); err != nil && p.alive.Err() == nil {
		return err
	}
	return p.nodes.call(p.nodes.ctx, "DELETE", p.path()+"?gracePeriodSeconds=0", nil, nil)
}

func (p *pod) runMain(c container) error {
	cmd, err := p.start(c)
	if err != nil {
		return err
	}
	running, ended := context.WithCancelCause(context.Background())
	go func() { ended(cmd.Wait()) }()
	for pause(running) {
		was := p.isReady()
		p.liveness.Store(p.ask(running, c, c.LivenessProbe))
		p.readiness.Store(p.ask(running, c, c.ReadinessProbe))
		if p.isReady() != was {
			p.nodes.check(p.report(!was))
		}
	}
	return fmt.Errorf("%s: %s", c.Name, cmd.ProcessState)
}

// ask returns the status that a probe gets, or 0 if there is no answer.
func (p *pod) ask(ctx context.Context, c container, probe *probe) int32 {
	if probe == nil {
		return http.StatusOK
	}
	for _, port := range c.Ports {
		if port.Name != probe.HTTPGet.Port {
			continue
		}
		request, _ := http.NewRequestWithContext(ctx, "GET", fmt.Sprintf("http://%s:%d%s", p.address, port.ContainerPort, probe.HTTPGet.Path), nil)
		if response, err := p.nodes.client.Do(request); err == nil {
			response.Body.Close()
			return int32(response.StatusCode)
		}
	}
	return 0
}

func (p *pod) report(ready bool) error {
	return p.nodes.call(p.nodes.ctx, "PATCH", p.path()+"/status", object{"status": object{
		"phase": "Running", "podIP": p.address, "podIPs": []object{{"ip": p.address}},
		"conditions": []object{{"type": "Ready", "status": map[bool]string{true: "True", false: "False"}[ready]}},
	}}, nil)
}

func (p *pod) start(c container) (*exec.Cmd, error) {
	root := p.dir() + "/root/" + c.Name
	variables, err := p.variables(c)
	if err := errors.Join(err, p.makeRoot(root, c)); err != nil {
		return nil, err
	}
	env := []string{"PATH=/usr/local/bin:/usr/bin:/bin", "HOME=/", "AWS_EC2_METADATA_DISABLED=true"}
	for name, value := range variables {
		env = append(env, name+"="+value)
	}
	own, shared := c.SecurityContext, p.Spec.SecurityContext
	user := *cmp.Or(own.RunAsUser, shared.RunAsUser)
	group := *cmp.Or(own.RunAsGroup, shared.RunAsGroup, new(0))
	capabilities := strings.ToLower(strings.Join(append([]string{"-all"}, own.Capabilities.Add...), ",+"))
	line := []string{
		"nsenter", "--net=/run/netns/" + p.address, "--root=" + root, "--wd=" + root,
		"setpriv", fmt.Sprint("--reuid=", user), fmt.Sprint("--regid=", group), fmt.Sprint("--groups=", *cmp.Or(shared.FSGroup, &group)),
		"--no-new-privs", "--inh-caps=-all", "--bounding-set=" + capabilities, "--",
	}
	for _, word := range slices.Concat(c.Command, c.Args) {
		line = append(line, expand(word, variables))
	}
	return start(p.alive, p.log(), env, line...)
}

var reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// expand replaces $(NAME) and $$ as Kubernetes does.
func expand(text string, variables map[string]string) string {
	return reference.ReplaceAllStringFunc(text, func(match string) string {
		if match == "$$" {
			return "$"
		}
		return cmp.Or(variables[match[2:len(match)-1]], match)
	})
}

func (p *pod) variables(c container) (map[string]string, error) {
	variables := map[string]string{}
	for _, v := range c.Env {
		switch from := v.ValueFrom; {
		case from.FieldRef.FieldPath == "status.podIP":
			variables[v.Name] = p.address
		case from.SecretKeyRef.Name != "":
			value, err := p.nodes.secret(p.alive, p.Metadata.Namespace, from.SecretKeyRef.Name, from.SecretKeyRef.Key)
			if err != nil {
				return nil, err
			}
			variables[v.Name] = string(value)
		default:
			variables[v.Name] = expand(v.Value, variables)
		}
	}
	return variables, nil
}

// makeRoot stands in for the image, with this machine's programs and the binary.
func (p *pod) makeRoot(root string, c container) error {
	var list struct{ Items []service }
	err := p.nodes.call(p.alive, "GET", in(p.Metadata.Namespace, "services"), nil, &list)
	var names []byte
	for _, s := range list.Items {
		names = fmt.Appendf(names, "%s %s %[2]s.%s.svc\n", s.Spec.ClusterIP, s.Metadata.Name, s.Metadata.Namespace)
	}
	err = errors.Join(err, writeFile(root+"/etc/hosts", names, 0o644), bind(root, root, false))
	for _, dir := range []string{"/usr", "/bin", "/lib", "/lib64", "/dev", "/proc", "/sys"} {
		if _, missing := os.Stat(dir); missing == nil {
			err = errors.Join(err, bind(dir, root+dir, true))
		}
	}
	err = errors.Join(err, bind(scratch+"/bin", root+"/usr/local/bin", true))
	for _, mount := range c.VolumeMounts {
		dir, failure := p.volume(p.Spec.Volumes[slices.IndexFunc(p.Spec.Volumes, func(v volume) bool { return v.Name == mount.Name })])
		err = errors.Join(err, failure, bind(dir, root+mount.MountPath, mount.ReadOnly))
	}
	return errors.Join(err, unix.MountSetattr(unix.AT_FDCWD, root, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
}

func bind(from, to string, readOnly bool) error {
	err := errors.Join(os.MkdirAll(to, 0o755), unix.Mount(from, to, "", unix.MS_BIND|unix.MS_REC, ""))
	if err == nil && readOnly {
		err = unix.MountSetattr(unix.AT_FDCWD, to, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	}
	return err
}

// volume returns the directory of a volume, with the owner and mode that a kubelet gives it.
func (p *pod) volume(v volume) (dir string, err error) {
	dir = p.dir() + "/volumes/" + v.Name
	switch {
	case v.EmptyDir != nil:
		return dir, errors.Join(os.MkdirAll(dir, 0o755), os.Chmod(dir, 0o777))
	case v.NFS != nil:
		return onNFS(v.NFS.Path), nil
	case v.HostPath != nil:
		if dir = onNode(p.Spec.NodeName, v.HostPath.Path); v.HostPath.Type == "DirectoryOrCreate" {
			err = os.MkdirAll(dir, 0o755)
		}
		return dir, err
	case v.Secret != nil:
		for _, item := range v.Secret.Items {
			value, failure := p.nodes.secret(p.alive, p.Metadata.Namespace, v.Secret.SecretName, item.Key)
			err = errors.Join(err, failure, writeFile(dir+"/"+item.Path, value, v.Secret.DefaultMode))
		}
		return dir, err
	case v.PersistentVolumeClaim != nil:
		var claim struct{ Spec struct{ VolumeName string } }
		var bound struct{ Spec volume }
		if err := p.nodes.call(p.alive, "GET", in(p.Metadata.Namespace, "persistentvolumeclaims/"+v.PersistentVolumeClaim.ClaimName), nil, &claim); err != nil {
			return "", err
		}
		if err := p.nodes.call(p.alive, "GET", "/api/v1/persistentvolumes/"+claim.Spec.VolumeName, nil, &bound); err != nil {
			return "", err
		}
		return p.volume(bound.Spec)
	}
	return "", fmt.Errorf("the volume %q is of a kind that these nodes lack", v.Name)
}
